"""Forks while a thread is held up at the named moment of a first call; prints "ok" if both sides get on."""

import os
import signal
import sys
import threading
import time

import numpy as np

import rtkernels
from rtkernels.runtime.cuda import source, toolkit

moment, reached = sys.argv[1], threading.Event()


def hold_up():
    if not reached.is_set():
        reached.set()
        time.sleep(0.5)


def hold_up_in(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: hold_up() or function(*arguments, **options))


def call():
    boxes = np.ones((2, 5), "float32")
    with rtkernels.backend("emulator" if moment in ("build", "signature") else "auto"):
        assert np.allclose(rtkernels.box_iou_rotated(boxes, boxes, aligned=True), 1)


first = call
if moment == "import":
    sys.addaudithook(lambda event, details: event == "import" and details[0] == "llvmlite" and hold_up())
elif moment == "build":
    hold_up_in(toolkit.library(), "nvrtcCompileProgram")
elif moment == "signature":
    hold_up_in(source, "signature")
else:
    import numba.core.compiler

    from rtkernels.runtime import caches

    if moment == "compile":
        hold_up_in(caches, "load")
    else:
        hold_up_in(numba.core.compiler, "compile_extra")
        first = numba.njit(lambda: 1)

signal.alarm(100)
thread = threading.Thread(target=first)
thread.start()
assert reached.wait(100)
wait_end, release_end = os.pipe()
if not (child := os.fork()):
    signal.alarm(100)
    call()
    os.read(wait_end, 1)  # lives on, as a data loader's worker does, with whatever pipes it inherited
    os._exit(0)
thread.join()
call()
os.write(release_end, b".")
assert os.waitpid(child, 0)[1] == 0
print("ok")
