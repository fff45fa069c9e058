"""What a release offered and stored still works. pin.py adds a release's files, which are never rewritten."""

import json
import runpy
import subprocess
import sys

import pytest
import release_cases as cases
import torch
from release_cases import FOLDER
from torch.utils._pytree import tree_flatten, tree_map_only

import rtkernels
from rtkernels.ops import tuning_file
from rtkernels.runtime import emulator


def releases_with(suffix):
    return sorted(path.name.removesuffix(f".{suffix}") for path in FOLDER.glob(f"*[0-9].{suffix}"))


@pytest.fixture(params=releases_with("flags.json"))
def version(request):
    return request.param


def stored(version, suffix):
    path = FOLDER / f"{version}.{suffix}"
    return json.loads(path.read_text()) if path.suffix == ".json" else torch.load(path, weights_only=False)


def assert_close(found, expected):
    """To float32's rounding, as a share of each tensor's largest value."""
    (found, structure), (expected, expected_structure) = tree_flatten(found), tree_flatten(expected)
    assert structure == expected_structure
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=2e-5 * b.abs().max().item())


def test_released_calls_still_bind(version):
    current = cases.signatures()
    for name, released in stored(version, "json")["signatures"].items():
        positional = [p for p in released if "POSITIONAL" in p[1]]
        assert current[name][: len(positional)] == positional, name
        assert all(p in current[name] for p in released), name
        assert all(p in released or p[2] is not None or "VAR" in p[1] for p in current[name]), name


def test_released_command_lines_still_parse(version):
    current, released = cases.flags(), stored(version, "flags.json")
    for name, flag in released.items():
        now = current[name]
        assert all(now[key] == flag[key] for key in ("nargs", "default", "const")), name
        assert now["choices"] is None or (flag["choices"] and set(flag["choices"]) <= set(now["choices"])), (
            name
        )
    commands = {name.rpartition(" ")[0] for name in released}
    for name, flag in current.items():
        if flag["required"] and name.rpartition(" ")[0] in commands:
            assert released[name]["required"], name


def test_the_benchmark_keeps_its_keys(version):
    released = stored(version, "bench.json")
    current = cases.benchmark(*(row["row"] for row in released["rows"]))
    assert current["format"] == released["format"]
    pairs = [(released, current), (released["machine"], current["machine"])]
    for old, new in zip(released["rows"], current["rows"], strict=True):
        assert (new["row"], new["timings"][0]["name"]) == (old["row"], old["timings"][0]["name"])
        pairs += [(old, new), (old["notes"], new["notes"]), (old["timings"][0], new["timings"][0])]
    for old, new in pairs:
        assert old.keys() <= new.keys()
        for key in old:
            kinds = {type(old[key]), type(new[key])} - {type(None)}
            assert len(kinds) <= 1 or kinds == {int, float}, key


def test_a_stored_benchmark_is_still_plotted(version, monkeypatch, tmp_path):
    report = stored(version, "bench.json")
    peer = report["rows"][0]["timings"][-1]
    peer["name"] = "torch-ms-deform-attn"  # the plot shows compiled peers, which a release is pinned without
    forward = report["rows"][0] | {"row": report["rows"][0]["row"].removesuffix("+backward")}
    (tmp_path / "bench.json").write_text(json.dumps(report | {"rows": [forward, *report["rows"]]}))
    monkeypatch.setattr(sys, "argv", ["plot", str(tmp_path / "bench.json")])
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    panel = runpy.run_path(str(FOLDER.parents[1] / "scripts" / "plot_benchmarks.py"))["panels"][0]
    assert [bar.get_width() for bar in panel.patches] == pytest.approx([peer["ratio"]] * 2)


def test_exported_programs_find_their_operators(version):
    current = [*map(torch._C.parse_schema, cases.schemas())]
    for schema in stored(version, "json")["schemas"]:
        assert any(x.is_backward_compatible_with(torch._C.parse_schema(schema)) for x in current), schema


RUN_PROGRAMS = """
import sys, torch, rtkernels.torch

found = []
for path, inputs in torch.load(sys.argv[1]).items():
    program = torch.export.load(path)
    inputs = {name: inputs[name] for name in program.example_inputs[0][0]}
    found.append((inputs, program.module()(inputs)))
torch.save(found, sys.argv[1])
"""


def test_exported_programs_run_on_other_inputs(version, tmp_path):
    torch.manual_seed(1)
    sizes = {"forward": 9, "backward": 5}  # only the forward program has dynamic shapes
    jobs = {str(FOLDER / f"{version}.{part}.pt2"): cases.inputs_of_calls(n) for part, n in sizes.items()}
    torch.save(jobs, exchange := tmp_path / "exchange.pt")
    subprocess.run([sys.executable, "-c", RUN_PROGRAMS, exchange], check=True)
    for (inputs, found), function in zip(torch.load(exchange), (cases.results, cases.gradients), strict=True):
        wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
        with rtkernels.backend("reference"):
            assert_close(dict(found), function(wide))


RUN_SAMPLER = """
import sys, torch, rtkernels.lab

torch.save(torch.export.load(sys.argv[1]).module()(torch.load(sys.argv[2])), sys.argv[2])
"""


@pytest.mark.parametrize("version", releases_with("sampler.pt2"))
def test_an_exported_sampler_is_rebuilt_from_its_program(version, tmp_path):
    torch.save(inputs := cases.filtering(3), exchange := tmp_path / "exchange.pt")
    subprocess.run(
        [sys.executable, "-c", RUN_SAMPLER, FOLDER / f"{version}.sampler.pt2", exchange], check=True
    )
    value, points, widths = (x.double() for x in inputs)
    with rtkernels.backend("reference"):
        assert_close(torch.load(exchange), cases.learnt_filter().sample(value, points, parameters=[widths]))


@pytest.mark.parametrize("version", releases_with("tuning.json"))
def test_a_stored_tuning_is_used_while_its_kernels_last(version, tuning_path):
    content = stored(version, "tuning.json")
    (entry,) = content["entries"]
    entry["sources"] = tuning_file.digests(entry["sources"])  # as if no kernel had changed since
    tuning_path.parent.mkdir()
    tuning_path.write_text(json.dumps(content))
    features = torch.ones(1, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    with rtkernels.backend("emulator"), emulator.dry_run() as launches:
        rtkernels.roi_align_rotated(features, torch.zeros(1, 6), 2)
    assert launches[0][1][0] == entry["launch"]["roi_forward_threads"] == 64
