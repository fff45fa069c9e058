"""torch's operators, the C++ library and pybind11, against Python's own."""

import gc
import random
from collections import Counter

import numpy as np
import pytest
import torch


def test_operators(host, place):
    x = torch.randn(3, 4, device=place)
    y = torch.cat([torch.tensor([[0, 5, 0, 0.0]], device=place), x[:2]])
    expected = [
        *(*x.max(1), x.max(), x.abs(), (2 * y + 3 * x)[None], x @ x.T),
        *(torch.cat([x, 1 - x / 2], -1).sum(0, True), x.argsort(-1, True), x[x > 0], x.int(), (2**x).std(0)),
        *((x[2, 3] + 3).cpu(), torch.tensor([1, 2]), x[2:].clamp(max=0.5), x.new_ones(2), x[x > 0]),
    ]
    torch.testing.assert_close(host.operators(x), expected)


def test_autograd_sees_the_operators(host):
    x = torch.randn(3, 4, dtype=torch.double, requires_grad=True)
    with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
        host.operators(x)


def test_functional_and_cublas(host, place):
    a, b = torch.randn(3, 4, device=place), torch.randn(2, 4, device=place)
    assert torch.equal(host.padded(a), torch.nn.functional.pad(a, (1, 2), value=7))
    torch.testing.assert_close(host.product(a, b), b @ a.T)


def test_a_name_of_the_source_wins_over_ours(host):
    assert host.own_helper() == -1


def test_the_mersenne_twister_is_the_standards(host):
    assert host.ten_thousandth_number() == 4123659995


def test_layouts(host):
    chance = random.Random(0)
    for _ in range(200):
        x = torch.empty([chance.choice([0, 1, 1, 2, 3, 3]) for _ in range(chance.choice([0, 1, 3, 4, 4]))])
        x = x.permute(chance.sample(range(x.ndim), x.ndim))
        last = x.is_contiguous(memory_format=torch.channels_last)
        found = host.layout(x)
        assert (found[0], *found[2:]) == (x.is_contiguous(), x.numel(), [*x.stride()])
        assert found[1] == last or not x.numel()


@pytest.mark.parametrize("count", [0, 10, 3000])
def test_containers(host, count):
    chance, bag = random.Random(count), []
    steps = [chance.randint(-60, 60) for _ in range(count)]
    for step in steps:
        if step >= 0:
            bag.append(step)
        elif -step in bag:
            bag.remove(-step)
    down, stable = sorted(steps, reverse=True), sorted(steps, key=lambda x: abs(x) // 8)
    assert host.containers(steps) == (sorted(bag), Counter(map(str, steps)), down, down, stable, len(bag))


def test_text(host):
    assert host.text(1 / 3) == "007|tru 0.333333   0.33"


def test_overloads_prefer_what_needs_no_conversion(host):
    given = 1, 1.0, np.float32(1), np.int64(1), 2**40, ("größe", [True, False])
    assert [*map(host.kind, given)] == ["int", "float", "float", "int", "float", "größe"]
    with pytest.raises(TypeError, match=r"kind\(arg0: tuple\[str, list\[bool\]\]\) -> str"):
        host.kind(("a", [True]))


def test_keywords_defaults_and_enums(host):
    x = torch.ones(1)
    assert host.pick(-3) == (-3, None, host.Mode.MEAN) and (host.MEAN.name, int(host.MEAN)) == ("MEAN", 5)
    assert host.pick(mode=host.SUM, b=x, a=1)[1] is x
    assert (host.__doc__, host.answer) == ("A fixture.", 42)
    for wrong in ({"a": 1.0}, {"a": 2**31}, {"a": 1, "mode": 0}, {"a": 1, "c": 2}):
        with pytest.raises(TypeError, match="incompatible"):
            host.pick(**wrong)


def test_a_class_lives_as_long_as_its_python_object(host):
    counter = host.Counter(3)
    counter.total += 1
    assert (counter.add(2), counter.total, host.alive()) == (6, 6, 1)
    del counter
    gc.collect()
    assert host.alive() == 0


def test_python_objects_and_calls_back_into_the_extension(host):
    array = np.zeros((2, 3), np.float32)
    assert host.objects(7, lambda n: n + len(host.kind(n)), array) == {"rows": 2}
    assert array.tolist() == [[0, 0, 0], [10, 0, 0]]
