"""The tuning file: what is used, what is passed over, and what survives a save."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rtkernels
from rtkernels import lab
from rtkernels.ops import tuning_file
from rtkernels.ops.declaration import operator_names
from rtkernels.ops.tuning_file import Entry
from rtkernels.runtime import emulator
from rtkernels.runtime.cuda import source

GOOD = Entry(
    "emulator",
    "roi_align_rotated",
    "float32, 8 channels, 1 level, NHWC",
    tuning_file.digests(["roi_forward.cu"]),
    {"roi_forward_threads": 64},
    1.5,
)
OTHER = GOOD._replace(specialisation="float32, 4 channels, 1 level, NHWC")


def threads(channels=8, dtype=torch.float32, boxes=1):
    features = torch.ones(1, channels, 3, 3, dtype=dtype).contiguous(memory_format=torch.channels_last)
    with rtkernels.backend("emulator"), emulator.dry_run() as launches:
        rtkernels.roi_align_rotated(features, torch.zeros(boxes, 6), 2)
    return launches[0][1][0]


def write(path, *entries, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    listed = [entry._asdict() if isinstance(entry, Entry) else entry for entry in entries]
    path.write_text(json.dumps({"format": 1, "entries": listed}), encoding)


def save(*entries):
    tuning_file.save("emulator", entries, operator_names())


def test_the_tests_have_a_file_of_their_own():
    assert "rtkernels-tests-" in str(tuning_file.path()) and not tuning_file.path().exists()


def test_the_usual_place(monkeypatch):
    monkeypatch.delenv("RTKERNELS_TUNING")
    monkeypatch.setenv("XDG_CACHE_HOME", "/some/cache")
    assert tuning_file.path() == Path("/some/cache/rtkernels/tuning.json")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_entry_serves_only_its_card_and_specialisation(tuning_path, encoding):
    write(tuning_path, GOOD, OTHER._replace(card="another", sources={"gone.cu": ""}), encoding=encoding)
    assert [threads(), threads(boxes=9), threads(4), threads(dtype=torch.float16)] == [64, 64, 256, 256]
    with lab.Variant(rtkernels.roi_align_rotated, launch={"roi_lanes": 8}):
        assert threads() == 256


def test_a_replay_does_not_outlive_its_tuning(tuning_path):
    assert [threads() for _ in range(3)] == [256] * 3
    save(GOOD)
    assert [threads() for _ in range(3)] == [64] * 3
    tuning_file.reset()
    assert threads() == 256


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (OTHER._replace(sources={"roi_forward.cu": "0" * 16}), "stale"),
        (OTHER._replace(sources={"../pyproject.toml": ""}), "stale"),
        (OTHER._replace(operator="nonesuch"), "unknown operator"),
        (OTHER._replace(launch={"warps": 2}), "unknown launch parameter 'warps'"),
        (OTHER._replace(launch={"roi_forward_threads": 50}), "multiple of 32"),
        (OTHER._replace(launch={"roi_forward_threads": 64.0}), "positive integer"),
        (OTHER._replace(launch={"roi_gather": [1]}), "True or False"),
        (OTHER._replace(launch=None), "damaged"),
        (OTHER._replace(sources={}), "damaged"),
        ({"card": "emulator"}, "damaged"),
        (7, "damaged"),
    ],
)
def test_a_bad_entry_is_passed_over_with_one_warning_and_only_a_stale_one_is_dropped(tuning_path, bad, words):
    write(tuning_path, *[bad] * 5, GOOD)
    with pytest.warns(RuntimeWarning, match=f"{words}.*and 2 more") as caught:
        assert [threads(4), threads(), threads(4, boxes=2)] == [256, 64, 256]
    assert len(caught) == 1
    before = json.loads(tuning_path.read_text())["entries"]
    save()
    assert json.loads(tuning_path.read_text())["entries"] == (before[-1:] if words == "stale" else before)


def test_an_edit_to_a_header_makes_an_entry_stale(tuning_path, monkeypatch):
    write(tuning_path, GOOD)
    read = source.read
    monkeypatch.setattr(source, "read", lambda name: read(name) + "\n" * (name == "filter.cuh"))
    monkeypatch.setattr(tuning_file, "_digest", tuning_file._digest.__wrapped__)
    entries, complaint = tuning_file.read("emulator", operator_names())
    assert not entries and "stale" in complaint


@pytest.mark.parametrize(
    "content",
    [
        b'{"format": 1, "entr',
        b"\xff\x00\xfe",
        b'{"format": 1, "entries": [7,]}',
        b'{"format": 1, "entries": [7], "entries": []}',
    ],
)
def test_a_damaged_file_is_passed_over_and_left_alone(tuning_path, content):
    write(tuning_path)
    tuning_path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match="the whole file") as caught:
        assert [threads(), threads(4)] == [256, 256]
    assert len(caught) == 1
    with pytest.raises(ValueError, match="not valid JSON"):
        save(GOOD)
    assert tuning_path.read_bytes() == content


@pytest.mark.filterwarnings("error")
def test_an_empty_file_has_nothing_to_lose(tuning_path):
    write(tuning_path)
    tuning_path.write_bytes(b"\n")
    assert threads() == 256
    save(GOOD)
    assert threads() == 64


def test_a_save_keeps_hand_edits_and_replaces_a_damaged_entry_of_its_own_key(tuning_path):
    edited = [
        GOOD._replace(card="another")._asdict() | {"note": "for the demo"},
        GOOD._replace(card="a third", speed_up="1,5")._asdict(),
    ]
    write(tuning_path)
    content = {"format": 1, "note": "mine", "entries": [*edited, GOOD._replace(launch=None)._asdict()]}
    tuning_path.write_text(json.dumps(content))
    save(GOOD)
    assert json.loads(tuning_path.read_text()) == content | {"entries": [*edited, GOOD._asdict()]}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"format": 2, "entries": [GOOD._asdict()]}, "format 2"),
        ({"format": 1, "rows": []}, "no tuning file"),
        ([], "no tuning file"),
    ],
)
def test_another_releases_or_programs_file_is_left_alone(tuning_path, content, words):
    write(tuning_path)
    tuning_path.write_text(text := json.dumps(content))
    with pytest.warns(RuntimeWarning, match=words):
        assert threads() == 256
    with pytest.raises(ValueError, match="--reset"):
        save(GOOD)
    assert tuning_path.read_text() == text


def test_a_save_keeps_other_cards_and_a_failed_one_keeps_all(tuning_path, monkeypatch):
    foreign = GOOD._replace(card="another", operator="of a later release")
    write(tuning_path, foreign, GOOD, OTHER)
    save(GOOD._replace(launch={}))
    expected = [foreign._asdict(), OTHER._asdict()]
    assert json.loads(tuning_path.read_text())["entries"] == expected

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save(GOOD)
    assert json.loads(tuning_path.read_text())["entries"] == expected


SAVER = """
import sys
from rtkernels.ops import tuning_file
print(flush=True), input()
sources = tuning_file.digests(["copy.cu"])
for n in range(25):
    entry = tuning_file.Entry("card", "op", f"{sys.argv[1]} {n}", sources, {"box_threads": 64}, 2)
    tuning_file.save("card", [entry], ["op"])
"""


def test_processes_that_save_at_once_lose_nothing_and_a_reader_sees_whole_files(tuning_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    savers = [subprocess.Popen([sys.executable, "-c", SAVER, name], **pipes) for name in "ab"]
    for saver in savers:
        saver.stdout.readline()
    for saver in savers:
        saver.stdin.write(b"\n"), saver.stdin.flush()
    while any(saver.poll() is None for saver in savers):
        assert tuning_file.read("card", ["op"])[1] == ""
    assert [saver.communicate()[0] == b"" and saver.returncode == 0 for saver in savers] == [True, True]
    assert len(tuning_file.read("card", ["op"])[0]) == 50
