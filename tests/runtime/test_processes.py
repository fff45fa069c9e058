"""What only a fresh process can show: imports, caches, threads, forks and ranks."""

import os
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


def test_a_later_process_compiles_nothing_and_survives_a_damaged_cache(tmp_path):
    # The generic processor has no half conversion and no wide vectors, like the least of Arm and x86.
    settings = {"NUMBA_CACHE_DIR": tmp_path, "NUMBA_DEBUG_CACHE": 1, "NUMBA_CPU_NAME": "generic"}
    first, second = (finish(start("-c", ONE_CALL, "auto", **settings)) for _ in range(2))
    assert second.count("data loaded") == first.count("data saved") > 0 and "data saved" not in second
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert "data loaded" not in finish(start("-c", ONE_CALL, "auto", **settings))


@pytest.mark.parametrize("name", ["auto", "emulator"])
def test_no_writable_cache(tmp_path, name):
    (blocked := tmp_path / "a file").touch()  # nothing can be made beneath it, even by root
    settings = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), blocked / "cache")
    program = "import numba.core.caching as c; c.CacheImpl._locator_classes.remove(c.InTreeCacheLocator)"
    program += ONE_CALL
    assert finish(start("-c", program, name, NUMBA_DEBUG_CACHE=1, **settings)) == ""
