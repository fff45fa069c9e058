"""What a release's `rtkernels install` left in site-packages still loads."""

import importlib
import shutil
import site
import sys
import zipfile

import pytest
import torch
from release_cases import FOLDER


@pytest.mark.parametrize("archive", sorted(FOLDER.glob("*.installed.zip")), ids=lambda path: path.name)
def test_installed_extensions_load(archive, tmp_path, monkeypatch):
    with zipfile.ZipFile(archive) as stored:
        stored.extractall(packages := tmp_path / "site-packages")
    shutil.copytree(packages / "pinned_copy/_C.rtkernels/src", tmp_path / "checkout/csrc")
    [recipe] = packages.glob("_rtkernels_editable_*/*/recipe.json")
    recipe.write_bytes(recipe.read_bytes().replace(b"/checkout", (tmp_path / "checkout").as_posix().encode()))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    site.addsitedir(str(packages))
    try:
        for extension in map(importlib.import_module, ("pinned_copy._C", "pinned_editable._C")):
            assert extension.scale(torch.arange(3.0)).tolist() == [1, 4, 7]
            assert extension.greeting == "pinned"
    finally:
        for name in [name for name in sys.modules if name.startswith(("pinned_", "_rtkernels_editable_"))]:
            del sys.modules[name]
