"""Holds docs/process-wide-effects.md to its word: what it does not list stays as it was."""

from commands import execute_python

PROGRAM = """
    import logging, multiprocessing, os, random, sys, threading, warnings
    import mmengine.runner.checkpoint, numba, numpy, torch, torch.onnx
    from IPython.core.interactiveshell import InteractiveShell

    def state():
        return {
            "environment": dict(os.environ),
            "path": list(sys.path),
            "warnings": list(warnings.filters),
            "logging": (list(logging.root.handlers), logging.root.level),
            "seeds": (random.getstate(), [*numpy.random.get_state()[1]], torch.get_rng_state().tolist()),
            "threads": (torch.get_num_threads(), threading.Thread.start),
            "start method": multiprocessing.get_start_method(allow_none=True),
            "safe globals": set(torch.serialization.get_safe_globals()),
            "magic": shell.find_cell_magic("cuda"),
        }

    shell = InteractiveShell.instance()
    shell.register_magic_function(lambda line, cell: None, "cell", "cuda")
    before = state()

    import rtkernels.compat, rtkernels.ext, rtkernels.lab, rtkernels.onnx

    rtkernels.box_iou_rotated(torch.ones(1000, 5), torch.ones(300, 5))
    rtkernels.compat.install(transformers=True)
    changed = [name for name, now in state().items() if now != before[name]]
    assert not changed, changed
"""


def test_importing_calling_and_installing_leave_the_rest_alone(tmp_path):
    execute_python(PROGRAM, IPYTHONDIR=str(tmp_path))
