import signal
import subprocess
import sys

import pytest
from commands import RTKERNELS, execute, write

FIND = """
import importlib.util, sys

def origin():
    return importlib.util.find_spec("MultiScaleDeformableAttention").origin
"""


def run(folder, *words, **options):
    return execute(RTKERNELS, "run", *words, cwd=folder, **options)


@pytest.mark.parametrize(
    "target", [["train.py"], ["-m", "train"], ["python", "train.py"], ["--", "train.py"]]
)
def test_arguments_and_exit_status_pass_through(target, tmp_path):
    write(tmp_path, {"train.py": FIND + "print(__name__, origin(), sys.argv[1:]); sys.exit(7)"})
    arguments = ["--force", "-m", "--help", "--", "two words", "$HOME;*", ""]
    result = run(tmp_path, *target, *arguments, status=7)
    assert result.stdout == f"__main__ rtkernels.compat {arguments}\n" and result.stderr == ""


def test_a_shell_script_passes_it_on(tmp_path):
    write(tmp_path, {"train.py": FIND + "print(origin())", "train.sh": '"$1" train.py'})
    assert run(tmp_path, "train.sh", sys.executable).stdout == "rtkernels.compat\n"


@pytest.mark.parametrize("target", ["train.sh", "./train.sh", "./train", "train"])
@pytest.mark.parametrize("first_line", ["", "#!/usr/bin/env bash"])
def test_an_executable_script_runs_and_finds_this_python(target, first_line, tmp_path, monkeypatch):
    script = f'{first_line}\n[[ -n $1 ]] && python train.py "$@"'
    programs = {"train.sh": script, "train": script, "other/train": script, "other/python": "#!/bin/false"}
    write(tmp_path, {"train.py": FIND + "print(sys.prefix, origin(), sys.argv[1:]); sys.exit(7)", **programs})
    for name in programs:
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'other'}:/usr/bin:/bin")
    result = run(tmp_path, target, "two words", status=7)
    assert result.stdout == f"{sys.prefix} rtkernels.compat ['two words']\n"


@pytest.mark.parametrize("first_line", [b"#!/bin/sh\r", b"#!/no/such/shell"])
def test_a_first_line_that_names_no_program_is_explained(first_line, tmp_path):
    (tmp_path / "train.sh").write_bytes(first_line + b"\ntrue\n")
    (tmp_path / "train.sh").chmod(0o755)
    assert "its #! line" in run(tmp_path, "./train.sh", status=127).stderr


def test_spawned_workers_have_it(tmp_path):
    script = """
if __name__ == "__main__":
    import multiprocessing
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(origin) == "rtkernels.compat"
    print("done")
"""
    write(tmp_path, {"train.py": FIND + script})
    assert run(tmp_path, "train.py").stdout == "done\n"


def test_torchrun_ranks_have_it(tmp_path):
    script = """
        import os, pathlib, torch
        import MultiScaleDeformableAttention as extension

        rank = float(os.environ["RANK"])
        value, middle = torch.full((1, 1, 2, 16), rank + 1), torch.full((1, 1, 2, 1, 4, 2), 0.5)
        shapes, starts = torch.tensor([[1, 1]]), torch.tensor([0])
        output = extension.ms_deform_attn_forward(value, shapes, starts, middle, middle[..., 0], 64)
        pathlib.Path(f"rank{rank:.0f}").write_text(str(output.mean().item()))
    """
    write(tmp_path, {"train.py": script})
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run(tmp_path, "torchrun", *rendezvous, "--nproc-per-node=2", "train.py")
    assert [(tmp_path / name).read_text() for name in ("rank0", "rank1")] == ["2.0", "4.0"]


def test_the_users_path_and_sitecustomize_still_apply(tmp_path):
    script = FIND + "import helper; print(sys.customized, origin())"
    files = {
        "site/sitecustomize.py": "import sys; sys.customized = 1",
        "site/helper.py": "",
        "train.py": script,
    }
    write(tmp_path, files)
    for words in (["train.py"], [RTKERNELS, "run", "train.py"]):
        result = run(tmp_path, *words, path=[tmp_path / "site"])
        assert result.stdout == "1 rtkernels.compat\n" and result.stderr == ""


def test_force(tmp_path):
    write(tmp_path, {"train.py": FIND + "print(origin())", "MultiScaleDeformableAttention.py": ""})
    assert run(tmp_path, "train.py").stdout.endswith("MultiScaleDeformableAttention.py\n")
    assert run(tmp_path, "--force", "train.py").stdout == "rtkernels.compat\n"


def test_a_signal_reaches_the_script(tmp_path):
    write(tmp_path, {"train.py": "print(flush=True); input()"})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([RTKERNELS, "run", "train.py"], cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [([], 2, "name what to run"), (["absent.py"], 127, "absent.py"), (["absent"], 127, "absent")],
)
def test_nothing_to_run(words, status, message, tmp_path):
    assert message in run(tmp_path, *words, status=status).stderr
