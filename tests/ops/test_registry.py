"""The schema that a record of arguments gives, and what the registry finds in the operators' folders."""

from collections.abc import Sequence
from typing import Generic

import pytest
from typing_extensions import NamedTuple

from rtkernels.ops import registry
from rtkernels.ops.arguments import Schema, Sizes, T
from rtkernels.ops.declaration import declared_operators, implementations
from rtkernels.runtime.cuda import source


class Inner(NamedTuple, Generic[T]):
    mask: T | None
    scales: tuple[float, ...]


class Outer(NamedTuple, Generic[T]):
    maps: Sequence[T]
    inner: Inner[T]
    sizes: Sizes
    last: T


def test_an_inner_record_is_spread_out_and_put_back():
    schema = Schema("own", Outer)
    assert schema.parameters == "Tensor[] maps, Tensor? mask, float[] scales, SymInt[] sizes, Tensor last"
    arguments = Outer(["a", "b"], Inner(None, (0.5,)), (3, 4), "c")
    split = (2, 0, (0.5,), (3, 4), 1), ["a", "b", "c"]
    assert schema.split(arguments) == schema.split([["a", "b"], None, [0.5], [3, 4], "c"]) == split
    assert schema.join(*split) == arguments and schema.join(*split).inner.scales == (0.5,)


def test_a_field_that_torch_cannot_pass_is_named():
    class Wrong(NamedTuple):
        options: dict

    with pytest.raises(TypeError, match="the field options"):
        Schema("own", Wrong)


def test_every_forward_operator_has_a_reference():
    forward = {x.name for x in declared_operators() if "grad_output" not in x.names}
    assert set(implementations("reference")) == forward


def test_no_two_operators_name_one_launch_parameter():
    names = [name for part in registry.parts("cuda") for name in getattr(part, "LAUNCH", ())]
    assert names and len(names) == len(set(names))


def test_a_bare_name_finds_one_of_our_cuda_files(tmp_path, monkeypatch):
    for file in ("one/a.cu", "common/b.cuh", "include/c.cuh", "include/b.cuh"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    monkeypatch.setattr(source, "CUDA_SRC", tmp_path)
    assert source.paths.__wrapped__() == {"a.cu": tmp_path / "one/a.cu", "b.cuh": tmp_path / "common/b.cuh"}
    (tmp_path / "common/a.cu").touch()
    with pytest.raises(RuntimeError, match="have the same name"):
        source.paths.__wrapped__()
