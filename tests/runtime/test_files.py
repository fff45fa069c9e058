import os
import threading

import pytest

from rtkernels.runtime import files
from rtkernels.runtime.files import write_whole


@pytest.mark.posix
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444, 0o755])
def test_a_replaced_file_keeps_its_mode_owner_and_link(tmp_path, mode):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"old")
    real.chmod(mode)
    if os.geteuid() == 0:
        os.chown(real, 1234, 5678)
    before = real.stat()
    link.symlink_to("real")
    write_whole(link, b"new")
    after = real.stat()
    assert link.is_symlink() and real.read_bytes() == b"new" and len(list(tmp_path.iterdir())) == 2
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


@pytest.mark.posix
def test_a_new_file_gets_the_usual_mode_behind_a_dangling_link_too(tmp_path):
    (tmp_path / "usual").write_bytes(b"")
    (tmp_path / "link").symlink_to("new")
    write_whole(tmp_path / "link", b"new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_failed_write_leaves_the_old_file_alone(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_whole(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_save_outlasts_a_reader(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    (closing := threading.Timer(0.2, path.open("rb").close)).start()
    write_whole(path, b"new")
    closing.join()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


@pytest.mark.parametrize(("refusals", "left"), [(3, b"new"), (10**9, b"old")])
def test_the_refusals_of_windows_are_waited_out_but_not_for_ever(tmp_path, monkeypatch, refusals, left):
    remaining, replace = iter(range(refusals)), os.replace

    def busy(*paths):
        if next(remaining, None) is not None:
            raise PermissionError(13, "Access is denied")
        replace(*paths)

    (path := tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "replace", busy)
    monkeypatch.setattr(files, "_ON_WINDOWS", True)
    if left == b"new":
        write_whole(path, b"new")
    else:
        monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0.05)
        with pytest.raises(PermissionError):
            write_whole(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [left]
