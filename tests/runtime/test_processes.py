"""What only a fresh process can show: imports, caches, threads, forks and ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS, ROOT = Path(__file__).with_name("programs"), Path(__file__).parents[2]
ONE_CALL = """
import sys, numpy as np, rtkernels
features, rois = np.ones((1, 8, 9, 9), "float16"), np.array([[0, 4, 4, 3, 3, 1]], "float32")
with rtkernels.backend(sys.argv[1]):
    found = rtkernels.roi_align_rotated(features, rois, 2)
assert (found == 1).all() and "torch" not in sys.modules and "cupy" not in sys.modules
"""


def start(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in environment.items()}}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def test_importing_loads_nothing_heavy():
    program = "import sys, rtkernels; print(sorted({'torch', 'cupy', 'numba', 'numpy'} & set(sys.modules)))"
    assert finish(start("-c", program)) == "[]"


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_threads_forks_and_spawns(layer):
    settings = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": 2, "OMP_NUM_THREADS": 2}
    assert finish(start(PROGRAMS / "crowd.py", **settings)) == "ok"


def test_two_ranks_share_a_cold_cache(tmp_path):
    settings = {"NUMBA_CACHE_DIR": tmp_path / "cache", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start(PROGRAMS / "two_ranks.py", rank, tmp_path / "store", **settings) for rank in (0, 1)]
    assert [finish(rank) for rank in ranks] == ["ok", "ok"]


@pytest.mark.parametrize("moment", ["import", "compile", "own compile", "build", "signature"])
def test_a_fork_while_another_thread_prepares_a_kernel(tmp_path, moment):
    settings = {"XDG_CACHE_HOME": tmp_path} if moment == "build" else {}
    assert finish(start(PROGRAMS / "untimely_fork.py", moment, **settings)) == "ok"


def test_two_threads_with_numbas_jit_disabled():
    program = "import crowd, hashlib; print(hashlib.sha256(crowd.work()).hexdigest())"
    settings = {"NUMBA_NUM_THREADS": 2, "OMP_NUM_THREADS": 2, "PYTHONPATH": f"{ROOT}{os.pathsep}{PROGRAMS}"}
    plain, disabled = (finish(start("-c", program, NUMBA_DISABLE_JIT=flag, **settings)) for flag in (0, 1))
    assert plain == disabled


def test_importing_and_calling_without_what_windows_lacks():
    program = """
import ctypes, mmap, os, numba
del os.register_at_fork, os.sched_getaffinity, os.RTLD_NOLOAD, mmap.MADV_HUGEPAGE
start = ctypes.CDLL.__init__
ctypes.CDLL.__init__ = lambda self, name, *rest, **more: start(self, os.fspath(name), *rest, **more)
"""
    assert finish(start("-c", program + ONE_CALL, "auto")) == ""


@pytest.mark.parametrize("kind", ["avx512", "avx2", "neon"])
def test_every_operator_with_each_kind_of_vector(kind):
    assert finish(start(PROGRAMS / "every_operator.py", RTKERNELS_VECTORS=kind)) == kind


def test_each_kind_of_vector_has_its_own_cached_kernels(tmp_path):
    settings = {"NUMBA_CACHE_DIR": tmp_path, "NUMBA_DEBUG_CACHE": 1}
    for kind in ("avx2", "neon"):
        log = finish(start("-c", ONE_CALL, "auto", RTKERNELS_VECTORS=kind, **settings))
        assert "data compiled" in log and "data loaded" not in log


def damage(files):
    """Each in one of three ways. The last leaves a file that still parses."""
    for index, file in enumerate(sorted(files)):
        content = file.read_bytes()
        half = len(content) // 2
        file.write_bytes(
            [content[:half], b"", content[:half] + b"\xcc" * 99 + content[half + 99 :]][index % 3]
        )


def test_a_damaged_cpu_cache_is_rebuilt_once(tmp_path):
    # The generic processor has no half conversion and no wide vectors, like the least of Arm and x86.
    settings = {"NUMBA_CACHE_DIR": tmp_path, "NUMBA_DEBUG_CACHE": 1, "NUMBA_CPU_NAME": "generic"}

    def compiled_and_loaded():
        log = finish(start("-c", ONE_CALL, "auto", **settings))
        return log.count("data compiled"), log.count("data loaded")

    kernels, _ = compiled_and_loaded()
    assert kernels > 1
    damage((tmp_path / "rtkernels" / "cpu").iterdir())
    assert [compiled_and_loaded(), compiled_and_loaded()] == [(kernels, 0), (0, kernels)]


def test_a_damaged_emulator_cache_is_rebuilt_once(tmp_path):
    finish(start("-c", ONE_CALL, "emulator", XDG_CACHE_HOME=tmp_path))
    damage(
        entries := [
            path for kind in ("ptx", "translated") for path in (tmp_path / "rtkernels" / kind).iterdir()
        ]
    )
    finish(start("-c", ONE_CALL, "emulator", XDG_CACHE_HOME=tmp_path, PATH=""))  # with no other compiler
    rebuilt = [path.stat().st_ino for path in entries]
    finish(start("-c", ONE_CALL, "emulator", XDG_CACHE_HOME=tmp_path))
    assert len(entries) > 3 and rebuilt == [path.stat().st_ino for path in entries]


def test_copies_of_the_package_share_kernels_until_traced_code_changes(tmp_path):
    def compiled(copy, edited=None):
        if not (package := tmp_path / copy / "rtkernels").exists():
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / "rtkernels", package, ignore=ignored, copy_function=shutil.copy)
        if edited:
            with (package / edited).open("a") as file:
                file.write("# edited\n")
        (script := package.with_name("call.py")).write_text(ONE_CALL)  # beside the copy, which it imports
        log = finish(start(script, "auto", NUMBA_CACHE_DIR=tmp_path / "cache", NUMBA_DEBUG_CACHE=1))
        return log.count("data compiled")

    kernels = compiled("first")
    assert kernels > 0
    assert compiled("second", "ops/roi_align/cuda.py") == 0
    assert compiled("second", "ops/sampling/taps.py") == kernels
    assert compiled("first") == 0


@pytest.mark.parametrize("name", ["auto", "emulator"])
def test_no_writable_cache(tmp_path, name):
    (blocked := tmp_path / "a file").touch()  # nothing can be made beneath it, even by root
    settings = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), blocked / "cache")
    assert finish(start("-c", ONE_CALL, name, **settings)) == ""
