"""Stored pickles open and compute what they did, and new ones hold only public names.

The files of ultralytics and rfdetr, `*.wrapped.pt`, get the same tests in tests/compat/wrapped.
"""

import io
import pickle
import pickletools
import re

import pytest
import release_cases as cases
import torch
from test_released import assert_close, releases_with, stored

import rtkernels
from rtkernels import _old_names


def each_release_with(suffix):
    return pytest.mark.parametrize("version", releases_with(suffix))


@each_release_with("pt")
def test_stored_modules_give_their_results(version):
    for (module, state, inputs, expected), (fresh, _) in zip(
        stored(version, "pt"), cases.modules(), strict=False
    ):
        fresh.load_state_dict(state)
        assert_close([module(**inputs), fresh(**inputs)], [expected] * 2)


@each_release_with("lab.pt")
def test_stored_samplers_and_variants_give_their_results(version):
    loaded = {}
    for name, (pickled, method, arguments, keywords, expected) in stored(version, "lab.pt").items():
        loaded[name] = pickle.loads(pickled)
        assert_close(getattr(loaded[name], method)(*arguments, **keywords), expected)
    assert loaded["sampler, attention"].name == "parabola"
    assert loaded["variant, launch"].name == "small blocks"
    assert loaded["variant, launch"].launch["roi_forward_threads"] == 64


@each_release_with("patched.pt")
def test_stored_patched_layers_still_run_on_rtkernels(version, suffix="patched.pt"):
    for form, (pickled, _, arguments, keywords, expected) in stored(version, suffix).items():
        with torch.autograd.profiler.profile() as profile:
            found = pickle.loads(pickled)(*arguments, **keywords)
        assert_close(found if torch.is_tensor(found) else found[0], expected)
        assert "rtkernels::ms_deform_attn" in {event.name for event in profile.function_events}, form


@each_release_with("kernels.pt")
def test_stored_kernels_and_their_functions_compute(version):
    loaded = {name: pickle.loads(pickled) for name, pickled in stored(version, "kernels.pt").items()}
    x = torch.linspace(-2, 2, 50)
    loaded.pop("kernel")(x, y := torch.zeros(50), 50)
    assert_close([y, loaded.pop("no backward")(x)], [3 * x**3] * 2)
    assert len(loaded) == 3
    for function in loaded.values():
        result = function(leaf := x.clone().requires_grad_())
        result.backward(x.cos())
        assert_close([result, leaf.grad], [3 * x**3, 9 * x**2 * x.cos()])


@each_release_with("held.pt")
def test_what_else_a_model_may_hold_opens(version):
    held = stored(version, "held.pt")
    pickled, _, (image, offset, mask), _, expected = held["DCNv2"]
    layer, convolve = pickle.loads(pickled), pickle.loads(held["dcn_v2_conv"])
    by_function = convolve(image, offset, mask, layer.weight, layer.bias, (2, 1), 1, 1, 1)
    assert_close([layer(image, offset, mask), by_function], [expected] * 2)
    for name, function in pickle.loads(held["functions"]).items():
        assert function is getattr(rtkernels, name)
    source = pickle.loads(held["source"])
    assert source.edit("edited", "again") == "// again" and source.file.endswith(".cu")


def objects_in(version, suffix):
    content = stored(version, suffix)
    if suffix == "pt":
        return [module for module, *_ in content]
    return [pickle.loads(x if isinstance(x, bytes) else x[0]) for x in content.values()]


def our_names_in(pickled):
    """Protocol 2 writes each as "module name"."""
    names = {argument for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    return {name for name in names if name.startswith("rtkernels")}


SUFFIXES = "pt", "lab.pt", "patched.pt", "kernels.pt", "held.pt"
EVERY_FILE = pytest.mark.parametrize(
    ("version", "suffix"), [(version, suffix) for suffix in SUFFIXES for version in releases_with(suffix)]
)


@EVERY_FILE
def test_a_new_pickle_names_no_private_module(version, suffix):
    """pin.py stores one of everything that can be pickled, so these are saved again."""
    for thing in objects_in(version, suffix):
        names = our_names_in(pickled := pickle.dumps(thing, protocol=2))
        assert names
        for name in names:
            assert re.fullmatch(r"rtkernels(\.lab|\.compat)? [A-Za-z]\w*", name)
        assert type(pickle.loads(pickled)) is type(thing)


def test_public_classes_and_functions_pickle_under_their_public_names():
    for name in rtkernels.__all__:
        assert our_names_in(pickle.dumps(getattr(rtkernels, name), protocol=2)) == {f"rtkernels {name}"}


@EVERY_FILE
def test_stored_pickles_need_none_of_the_files_that_they_name(version, suffix, monkeypatch):
    class AfterEveryMove(pickle.Unpickler):
        def find_class(self, module, name):
            if module in _old_names.OLD_NAMES:
                return _old_names.resolve(module, name)
            assert not module.startswith("rtkernels.") or module in ("rtkernels.lab", "rtkernels.compat")
            return super().find_class(module, name)

    expected = [type(thing) for thing in objects_in(version, suffix)]
    monkeypatch.setattr(pickle, "Unpickler", AfterEveryMove)  # which torch.load subclasses
    monkeypatch.setattr(pickle, "loads", lambda pickled: AfterEveryMove(io.BytesIO(pickled)).load())
    assert [type(thing) for thing in objects_in(version, suffix)] == expected
