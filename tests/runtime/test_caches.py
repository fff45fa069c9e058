"""The folder of compiled code."""

import os

import pytest

from rtkernels.runtime import caches


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_numbas_variable_comes_first(tmp_path, monkeypatch):
    assert caches.folder("cpu") == tmp_path / "rtkernels" / "cpu"
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    assert caches.folder("cpu") == tmp_path / "numba" / "rtkernels" / "cpu"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"x" + b[1:]])
def test_a_damaged_entry_is_missing(damage):
    caches.store("cpu", "entry", b"machine code")
    assert caches.load("cpu", "entry") == b"machine code"
    (path := caches.folder("cpu") / "entry").write_bytes(damage(path.read_bytes()))
    assert caches.load("cpu", "entry") is None


def test_a_full_folder_loses_the_entries_used_least_recently(monkeypatch):
    for age, name in enumerate("abcd"):
        caches.store("cpu", name, bytes(1000))
        os.utime(caches.folder("cpu") / name, (0, 1e9 - 100 * age))
    caches.load("cpu", "d")
    monkeypatch.setattr(caches, "MOST_BYTES", 2500)
    caches._prune.cache_clear()  # as in a new process
    caches.store("cpu", "e", bytes(1000))
    assert sorted(os.listdir(caches.folder("cpu"))) == ["a", "d", "e"]
