import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
RTKERNELS = Path(sys.executable).with_name("rtkernels")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def execute(*command, cwd=ROOT, path=(), status=0):
    """Run a command on this checkout, with `path` first on its PYTHONPATH, and check its exit status."""
    path = os.pathsep.join(map(str, [*path, ROOT]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def execute_python(program, **variables):
    """Runs indented source in a new process, with these further environment variables."""
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], env=os.environ | variables, check=True)
