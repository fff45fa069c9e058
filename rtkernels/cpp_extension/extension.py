"""A loaded extension: its program and memory, and the calls between Python and its host code.

One call runs at a time, as under pybind11, where a call holds Python's lock. So a source's static variables
are safe, and so is the state here.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TextIO, TypeVar

import torch

from rtkernels.cpp_extension import compiling, gpu, guises, wire
from rtkernels.cpp_extension.held import EXPOSED, Held, Mismatch
from rtkernels.cpp_extension.launches import Launcher
from rtkernels.cpp_extension.memory import Memory, words_at
from rtkernels.runtime import emulator, ptx

Service = TypeVar("Service", bound=Callable[..., Any])
SERVICES: dict[str, Callable[..., Any]] = {}
_MOST_UNPRINTED = 64
_loaded: weakref.WeakSet[Extension] = weakref.WeakSet()


def service(function: Service) -> Service:
    """Lets C++ call it as `ask("name", ...)`. Its first parameter is the extension."""
    SERVICES[function.__name__] = function
    return function


class WrongArgument(Mismatch):
    """Its `args` are the argument's position, and what was expected."""


class Function:
    """A C++ function, called with positional arguments. `kinds` are its result's and then its parameters'."""

    def __init__(self, extension: Extension, pointer: int, closure: int, kinds: Sequence[wire.Kind]) -> None:
        self.extension, self.name, self.symbol = (
            extension,
            "a function",
            extension.program.function_at(pointer),
        )
        self.result, *self.parameters = kinds
        self.writers = [*map(wire.writer, self.parameters)]
        self.guise = guises.TRUTH
        self._closure = (ctypes.c_int64 * 2)(closure)
        self.arguments = ctypes.addressof(self._closure)
        extension.memory.roots.add(closure)

    def __call__(self, *arguments: Any) -> Any:
        return self.extension.call(self, arguments)


class Extension:
    def __init__(self, name: str, texts: Sequence[str]) -> None:
        self.module = ModuleType(name)
        self.externals = {
            "rtkernels_serve": self._serve,
            "rtkernels_launch": self._launch,
            "rtkernels_grow_wire": lambda _: self.wire.grow(0),
            "rtkernels_new_block": self._new_block,
            "rtkernels_free_block": lambda at: self.memory.free(words_at(at, 1)[0]),
        }
        self.program: ptx.Program = ptx.Program(
            texts, self.externals, lambda text: self.say(sys.stdout, text)
        )
        self.memory: Memory = Memory(self.program.variables)
        self.held = Held(self.memory)
        self.wire: wire.Wire = wire.Wire(self.memory, self.held, lambda *parts: Function(self, *parts))
        self.launcher = Launcher(self.program, self.wire)
        self.lock, self._depth = threading.RLock(), 0
        self.disposals: list[tuple[Function, int]] = []  # of C++ objects whose Python side has gone
        self.kept: dict[str, Any] = {}  # whatever else must last as long as the extension
        # Of the running call:
        self.gpu: int | None = None  # -1 if it runs on the CPU, and None until that is known
        self.disguised = False  # whether any of its CPU tensors passes for a CUDA one
        self.has_effects = False  # whether it has done something that must not be done twice
        self.said: list[tuple[TextIO, str]] = []  # what it has printed, and we have not yet
        self.grad_mode: bool | None = None  # the caller's, if it has been changed
        _loaded.add(self)

    def start(self) -> None:
        """Runs what C++ runs before `main`, and PYBIND11_MODULE."""
        shared = ctypes.c_int64(ctypes.addressof(self.wire.shared))
        self.program.call("rtkernels_connect", ctypes.addressof(shared), self.memory.regions)
        with self.lock:
            for name in self.program.functions:
                if name.partition(".")[0] == compiling.START:
                    self.gpu, self._depth = None, 1
                    self.program.call(
                        name, ctypes.addressof(shared), self.memory.regions, self.module.__name__
                    )
            self._depth = 0
            self.held.sweep()
            self._print()

    def say(self, file: TextIO, text: str) -> None:
        """Output waits for the call's end, since it may be the words of an error, or of a vain attempt."""
        if len(self.said) >= _MOST_UNPRINTED:
            self._print()
        self.said.append((file, text))

    def _print(self) -> None:
        said, self.said = self.said, []
        for file, text in said:
            file.write(text)

    def device(self) -> torch.device:
        """Where the running call's kernels run. With no tensor to go by, that is the current GPU, if any."""
        if self.gpu is None:
            self.gpu = gpu.current()
        return torch.device("cpu") if self.gpu < 0 else torch.device("cuda", self.gpu)

    def call(self, function: Function, arguments: Sequence[Any], converts: bool = True) -> Any:
        with self.lock:
            if self._depth:  # it comes from an operator or a Python function that the running call called
                return self._run(function, arguments, converts, -self.disguised)
            while self.disposals:
                dispose, owner = self.disposals.pop()
                self._attempts(dispose, [owner], True)
                self.memory.roots.discard(owner)
            return self._attempts(function, arguments, converts)

    def _attempts(self, function: Function, arguments: Sequence[Any], converts: bool) -> Any:
        """Tries the call under one guise after another. See guises.py."""
        shared, held = self.wire.shared, self.held
        failed: list[guises.Attempt] = []
        # Whoever asks for the emulator wants the kernels checked, and not a CPU path.
        following: int | None = function.guise or -(guises.KERNELS_FIRST or emulator.is_wanted())
        while following is not None:
            guise: int = following
            if kept := [*held.records]:
                held.describe_all()  # Python may have resized what an earlier call kept
            self.memory.recent.clear()
            self.disguised, self.has_effects, self.grad_mode = guise != guises.TRUTH, False, None
            shared[wire.QUESTIONS] = shared[wire.LOCATED_AT] = shared[wire.OPEN_LAUNCHES] = 0
            try:
                result = self._run(function, arguments, converts, guise)
                if guise or self.has_effects or not self._has_skipped_its_work(function):
                    if failed:
                        function.guise = guise
                    return result
                following = None if failed else guises.ALL_CUDA
            except BaseException as error:
                attempt = self._attempt(guise, error)
                self._clean_up(kept)
                if not attempt:
                    raise
                self.said.clear()
                failed.append(attempt)
                following = guises.next_guise(failed)
            finally:
                held.sweep()
                if self.said:
                    self._print()
        try:
            raise guises.furthest(failed).error
        finally:
            del failed, attempt  # or the error's traceback would keep itself alive, and the arguments with it

    def _run(self, function: Function, arguments: Sequence[Any], converts: bool, guise: int) -> Any:
        link = self.wire
        link.out, link.converts, link.guises, link.position, link.gpu = [], converts, guise, 0, -1
        position = 0
        try:
            for position, write in enumerate(function.writers):
                write(link, arguments[position])
        except Mismatch as error:
            raise WrongArgument(position, *error.args) from None
        link.send()
        if not self._depth:
            self.gpu = link.gpu if link.position else None
        self._depth += 1
        try:
            self.program.call(function.symbol, function.arguments, self.memory.regions, function.name)
        finally:
            self._depth -= 1
        return link.receive()[0]

    def _has_skipped_its_work(self, function: Function) -> bool:
        """As after `if (x.is_cuda()) ...` with no `else`."""
        shared = self.wire.shared
        if shared[wire.LOCATED_AT] != shared[wire.QUESTIONS] or not shared[wire.QUESTIONS] or self.gpu != -1:
            return False
        touched = any(each.words[EXPOSED] for each in self.held.records.values())
        return not touched and (function.result == "None" or "Tensor" in str(function.result))

    def _attempt(self, guise: int, error: BaseException) -> guises.Attempt | None:
        """None if other guises are out of the question."""
        shared = self.wire.shared
        if (
            not isinstance(error, RuntimeError)
            or self.has_effects
            or self.gpu != -1
            or not shared[wire.LOCATED_AT]
        ):
            return None
        located, questions = self.held.at.get(shared[wire.LOCATED]), shared[wire.QUESTIONS]
        position = located.position if located else -1
        return guises.Attempt(guise, error, questions, shared[wire.LOCATED_AT] == questions, position)

    def _clean_up(self, kept: list[int]) -> None:
        """Does what the destructors of a failed call would have done. `kept` were held before it."""
        records = [record for key, record in self.held.records.items() if key not in kept]
        reachable = self.memory.reachable(record.address for record in records)
        for record in records:
            if record.address not in reachable:
                self.held.drop(record)
        for address in {*self.memory.recent} & self.memory.blocks.keys() - reachable:
            self.memory.free(address)
        if self.grad_mode is not None:
            torch.set_grad_enabled(self.grad_mode)

    def _serve(self, _: int) -> None:
        link = self.wire
        name, kind, *arguments = link.receive()
        link.guises = -(self.disguised if link.guise_read is None else link.guise_read)
        self.held.sweep_within_call(self.launcher.count)
        answer = SERVICES[name](self, *arguments)
        link.out, link.converts, link.position = [], True, -1
        try:
            wire.writer(kind)(link, answer)
        except Mismatch as error:
            raise RuntimeError(f"C++ cannot take {answer!r:.200}: expected {error}") from None
        link.send()

    def _launch(self, _: int) -> None:
        self.has_effects = True
        if self.gpu is None:
            self.gpu = gpu.current()
        self.launcher.launch(self.gpu)

    def _new_block(self, arguments: int) -> None:
        words = words_at(arguments, 3)
        words[0] = self.memory.for_heap(words[1] % 2**64, words[2])


def _after_fork() -> None:
    """The thread that was inside a call is gone. What that call held is leaked."""
    for extension in _loaded:
        if extension.lock.acquire(blocking=False):
            extension.lock.release()
        else:
            extension.lock, extension._depth = threading.RLock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
