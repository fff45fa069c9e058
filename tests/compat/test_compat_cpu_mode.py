"""`rtkernels run --cpu` changes torch for good, so its checks run in a process of their own."""

from pathlib import Path

from commands import RTKERNELS, execute, write

CHECKS = Path(__file__).with_name("cpu_mode")


def test_code_written_for_cuda_runs(tmp_path):
    words = "-m", "pytest", "-q", "--noconftest", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"
    assert "passed" in execute(RTKERNELS, "run", "--cpu", *words, "check_cpu_mode.py", cwd=CHECKS).stdout


def test_it_is_off_unless_asked_for_and_the_failure_names_it(tmp_path, monkeypatch):
    script = """
        import pytest, torch

        assert not torch.cuda.is_available()
        torch.save(torch.ones(1), "saved.pt")
        for attempt in (
            lambda: torch.ones(1).cuda(),
            lambda: torch.ones(1, device="cuda"),
            lambda: torch.cuda.set_device(0),
            lambda: torch.load("saved.pt", map_location="cuda"),
        ):
            with pytest.raises(Exception, match="rtkernels run --cpu") as caught:
                attempt()
            assert str(caught.value).count("--cpu") == 1
        print("done")
    """
    write(tmp_path, {"train.py": script})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert execute(RTKERNELS, "run", "train.py", cwd=tmp_path).stdout == "done\n"
