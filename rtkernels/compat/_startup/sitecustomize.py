"""`rtkernels run` and `install` put this folder first on PYTHONPATH, so their Pythons start here."""

import importlib.machinery
import importlib.util
import os
import sys


def _install() -> None:
    try:
        from rtkernels.compat import install
    except ImportError as error:
        print(f"rtkernels run: {sys.executable} goes on without rtkernels ({error})", file=sys.stderr)
    else:
        force, cpu = (os.environ.get(f"RTKERNELS_RUN_{option}") == "1" for option in ("FORCE", "CPU"))
        install(force=force, transformers=True, torchvision=True, cpu=cpu)


def _prepare_build(text: str) -> None:
    import json

    settings = json.loads(text)
    # Few projects declare that their setup.py needs torch. An isolated build's own packages still come first.
    sys.path += [folder for folder in settings["path"] if folder not in sys.path]
    sys.path.insert(0, os.path.normpath(os.path.join(__file__, *[os.pardir] * 4)))  # this very rtkernels
    importlib.import_module("rtkernels.compat._building").prepare(settings)
    del sys.path[0]


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first `sitecustomize` on the path, and the user or the system may have one."""
    here = os.path.dirname(os.path.realpath(__file__))
    folders = [os.path.realpath(folder) for folder in sys.path]
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    # First, because it may be what puts rtkernels on the path.
    _run_hidden_sitecustomize()
finally:
    if "RTKERNELS_INSTALLING" in os.environ:
        _prepare_build(os.environ["RTKERNELS_INSTALLING"])
    else:
        _install()
