"""The package as users get it: installed outside the checkout, with none of the extras."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]
# The dependencies come from this environment, so the extras are hidden instead.
WITHOUT_EXTRAS = """
import runpy, sys
for extra in "cupy jax matplotlib ml_dtypes onnx onnxruntime onnxscript scipy torchvision".split():
    sys.modules[extra] = None
import rtkernels
assert rtkernels.__file__.startswith(sys.argv.pop(1)), rtkernels.__file__
from rtkernels.runtime.cuda.source import CUDA_SRC
assert CUDA_SRC.parent.name == "rtkernels"
runpy.run_module("rtkernels", run_name="__main__")
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def sources(tmp_path):
    for name in ("rtkernels", "cuda_src"):
        shutil.copytree(
            ROOT / name, tmp_path / "sources" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, tmp_path / "sources")
    return tmp_path / "sources"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(tmp_path, sources, origin):
    if origin == "wheel":
        run(
            sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, sources
        )  # by way of the sdist
        (package,) = tmp_path.glob("rtkernels-*-py3-none-any.whl")
        names = zipfile.ZipFile(package).namelist()
        assert {f"rtkernels/{x.relative_to(ROOT)}" for x in ROOT.glob("cuda_src/**/*.*")} <= set(names)
        assert "rtkernels/runtime/ptx/support/scheduler.cu" in names
    else:
        identity = (
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        )
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
            run("git", *command, cwd=sources)
        package = f"git+{sources.as_uri()}"
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    assert (site / "bin" / "rtkernels").exists()
    environment = {**os.environ, "PYTHONPATH": str(site), "PATH": ""}  # no compiler either
    output = run(sys.executable, "-c", WITHOUT_EXTRAS, site, "demo", cwd=tmp_path, env=environment)
    assert "float64 reference" in output and Image.open(tmp_path / "rtkernels-demo.png").size > (1000, 400)
