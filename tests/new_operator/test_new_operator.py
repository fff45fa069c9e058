"""docs/architecture.md's steps for a new operator, taken in a copy of the project. toy/ has the new files."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from commands import ROOT

PUBLIC_FUNCTION = """
from rtkernels.ops.scale import SCALE, ScaleArgs


def scale(input, factor):
    return _binding(input).call(SCALE, ScaleArgs(input, float(factor)))
"""
EDITS = {
    "_api.py": lambda text: text + PUBLIC_FUNCTION,
    "__init__.py": lambda text: text.replace("__all__ = [", '__all__ = ["scale",'),
}
IN_JAX = """
def test_scale0_in_jax():
    import jax, rtkernels.jax

    loss = lambda x: (rtkernels.jax.scale(x, 3) ** 2).sum()
    assert jax.grad(loss)(jax.numpy.ones((1, 2))).tolist() == [[18, 18]]
"""


def test_two_folders_and_a_public_name_make_an_operator_that_conforms(tmp_path):
    for folder in ("rtkernels", "cuda_src", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    toy = Path(__file__).with_name("toy")
    assert not any((ROOT / file.relative_to(toy)).is_file() for file in toy.rglob("*"))
    shutil.copytree(toy, tmp_path, dirs_exist_ok=True)
    for name, edit in EDITS.items():
        file = tmp_path / "rtkernels" / name
        file.write_text(edit(file.read_text()))
    (tmp_path / "tests/conformance/test_in_jax.py").write_text(IN_JAX)

    # Inductor and the other dtypes would only add compile time.
    chosen = "(scale0 or scale1) and not (compiled or dtypes or bfloat16 or autocast)"
    command = [sys.executable, "-m", "pytest", "-q", "tests/conformance", "-m", "not gpu", "-k", chosen]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) > 40
