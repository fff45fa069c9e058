"""What a release offered and stored still works. The files in released/ are never rewritten.

For a new release, run this file as a script and commit what it adds.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest
import torch
from oracle import LEVELS, assert_close, roi_inputs

import rtkernels
import rtkernels.torch

RELEASED = Path(__file__).with_name("released")
PACKAGES = [f"rtkernels{suffix}" for suffix in ("", ".lab", ".compat", ".onnx", ".ext", ".jax")]
each_release = pytest.mark.parametrize("version", sorted(path.stem for path in RELEASED.glob("*.json")))


def parameters(function):
    """[name, kind, default], with None for a required one."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            public = getattr(package, name)
            members = vars(public) if isinstance(public, type) else {"": public}
            found[f"{package.__name__}.{name}"] = []
            for key, member in members.items():
                if inspect.isfunction(member) and (key == "__init__" or not key.startswith("_")):
                    found[f"{package.__name__}.{name}.{key}".rstrip(".")] = parameters(member)
    return found


def schemas():
    return sorted(str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("rtkernels::"))


@each_release
def test_released_calls_still_bind(version):
    current = signatures()
    for name, released in json.loads((RELEASED / f"{version}.json").read_text())["signatures"].items():
        positional = [p for p in released if "POSITIONAL" in p[1]]
        assert current[name][: len(positional)] == positional, name
        assert all(p in current[name] for p in released), name
        assert all(p in released or p[2] is not None or "VAR" in p[1] for p in current[name]), name


@each_release
def test_exported_programs_find_their_operators(version):
    current = [*map(torch._C.parse_schema, schemas())]
    for schema in json.loads((RELEASED / f"{version}.json").read_text())["schemas"]:
        assert any(x.is_backward_compatible_with(torch._C.parse_schema(schema)) for x in current), schema


@each_release
def test_stored_modules_give_their_results(version):
    cases = torch.load(RELEASED / f"{version}.pt", weights_only=False)
    for (stored, state, inputs, expected), fresh in zip(cases, modules(), strict=False):
        fresh.load_state_dict(state)
        assert_close([stored(**inputs), fresh(**inputs)], [expected] * 2)


def modules():
    """Only ever appended to."""
    return [
        rtkernels.MultiScaleDeformableAttention(8, 2, 2, 2, batch_first=True).eval(),
        rtkernels.RoIAlignRotated((3, 2), 0.5, 2, clockwise=True),
        rtkernels.MultiLevelRoIAlignRotated(2, [1, 0.5], 2, finest_scale=2),
    ]


def store_this_release():
    torch.manual_seed(0)
    features, rois = roi_inputs(channels=2)
    attention = {"query": torch.randn(1, 3, 8), "value": torch.randn(1, 75, 8)}
    inputs = [
        {**attention, "reference_points": torch.rand(1, 3, 2, 2), "spatial_shapes": LEVELS},
        {"input": features, "rois": rois},
        {"features": [features, torch.randn(2, 2, 6, 7)], "rois": rois},
    ]
    cases = []
    with torch.no_grad(), rtkernels.backend("reference"):
        for module, given in zip(modules(), inputs, strict=True):
            for parameter in module.parameters():
                parameter.normal_(std=0.5)
            cases.append((module, module.state_dict(), given, module(**given)))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(found)}" for name, found in signatures().items())
    with (RELEASED / f"{rtkernels.__version__}.json").open("x") as file:
        file.write(f'{{"schemas": {json.dumps(schemas(), indent=0)},\n"signatures": {{\n{lines}\n}}}}\n')
    with (RELEASED / f"{rtkernels.__version__}.pt").open("xb") as file:
        torch.save(cases, file)


if __name__ == "__main__":
    store_this_release()
