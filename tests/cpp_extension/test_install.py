"""`rtkernels install` with the real pip, into an empty environment that sees this one's packages."""

import importlib
import json
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from rtkernels.cli import CommandError, install, main
from rtkernels.cpp_extension import compiling, installed

pytestmark = pytest.mark.posix


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


@pytest.fixture
def checkout(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("project"), tmp_path / "my checkout é"))


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """The new environment's site-packages."""
    venv.create(root := tmp_path / "env", symlinks=True)
    folder = Path(sysconfig.get_path("purelib", "venv", {"base": root, "platbase": root}))
    (folder / "outer.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.setattr(sys, "executable", str(root / "bin" / "python"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    for name in ("PIP_NO_INDEX", "PIP_DISABLE_PIP_VERSION_CHECK"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    yield folder
    forget()


def forget():
    for name in [name for name in sys.modules if name.startswith(("tiny", "_rtkernels_editable"))]:
        del sys.modules[name]


def imported(packages):
    forget()
    site.addsitedir(str(packages))
    importlib.invalidate_caches()
    return importlib.import_module("tiny._C")


def uninstall():
    subprocess.run([sys.executable, "-m", "pip", "uninstall", "-qy", "tiny"], check=True)


def test_isolated_install_needs_neither_the_checkout_nor_a_second_compile(
    checkout, packages, monkeypatch, capfd
):
    # There is no index to get torch from, so this passes only if the installed one is used.
    build = '[build-system]\nrequires = ["torch>=2"]\nbuild-backend = "setuptools.build_meta"\n'
    (checkout / "pyproject.toml").write_text(build)
    before = files_in(checkout), files_in(packages)
    assert main(["install", "-q", str(checkout)]) == 0
    assert "Compiling tiny._C: 100%" in capfd.readouterr().err
    assert files_in(checkout) == before[0]
    shutil.rmtree(checkout)
    monkeypatch.setattr(compiling, "_compile", None)
    extension = imported(packages)
    assert extension.scale(torch.arange(3.0)).tolist() == [1, 4, 7]
    assert extension.greeting == "it's me"
    assert str(checkout.parent) not in (packages / "tiny/_C.rtkernels/recipe.json").read_text()
    uninstall()
    assert files_in(packages) == before[1]


def test_editable_install_follows_edits(checkout, packages, monkeypatch):
    before = files_in(checkout), files_in(packages)
    monkeypatch.chdir(checkout)
    assert main(["install", "-q", "--no-build-isolation", "-e", "."]) == 0
    assert files_in(checkout) == before[0]
    monkeypatch.chdir(packages)
    assert imported(packages).scale(torch.arange(3.0)).tolist() == [1, 4, 7]
    source = checkout / "csrc/scale.cu"
    source.write_text(source.read_text().replace("+ OFFSET", "- OFFSET"))
    assert imported(packages).scale(torch.arange(3.0)).tolist() == [-1, 2, 5]
    source.unlink()
    with pytest.raises(ImportError, match=r"scale\.cu.*rtkernels install"):
        imported(packages)
    uninstall()
    assert files_in(packages) == before[1]


def test_failed_install_names_the_line_and_leaves_nothing(checkout, packages, capfd):
    source = checkout / "csrc/scale.cu"
    source.write_text(source.read_text().replace("y.numel()", "misspelt"))
    before = files_in(checkout), files_in(packages)
    assert main(["install", "-q", "--no-build-isolation", str(checkout)]) == 1
    said = capfd.readouterr().err.rpartition("nothing was installed")[2]
    assert f"{source}(8)" in said and "misspelt" in said
    assert (files_in(checkout), files_in(packages)) == before


def test_a_binary_in_an_editable_checkout_is_refused(checkout):
    (checkout / "tiny/_C.so").touch()
    described = {"name": "tiny._C", "folder": "tiny", "sources": [], "cflags": [], "cuda_cflags": []}
    with pytest.raises(CommandError, match=r"_C\.so is left from an earlier build"):
        install._complete(checkout / "tiny.whl", checkout, [described], is_editable=True)


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"format": 2}), "Upgrade rtkernels"), ("{", "rtkernels install")]
)
def test_a_recipe_that_cannot_be_read_says_what_to_do(tmp_path, text, message):
    (tmp_path / "_C.rtkernels").mkdir()
    (tmp_path / "_C.rtkernels/recipe.json").write_text(text)
    with pytest.raises(ImportError, match=message):
        installed.recipe_beside(str(tmp_path / "_C.py"))
