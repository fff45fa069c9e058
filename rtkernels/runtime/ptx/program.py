"""PTX modules as one program, whose kernels and functions are translated when they are first used."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from hashlib import sha256

import numpy as np

from rtkernels.runtime.errors import KernelFault, Unsupported
from rtkernels.runtime.ptx import faults, lanes, machine, printing
from rtkernels.runtime.ptx.context import ENTRY, Mode
from rtkernels.runtime.ptx.linking import FUNCTION_POINTERS, Image, Linked
from rtkernels.runtime.ptx.regions import Region, Regions
from rtkernels.runtime.ptx.run import Checks, Executable, Run
from rtkernels.runtime.ptx.scheduler import scheduler
from rtkernels.runtime.ptx.syntax import Function
from rtkernels.runtime.ptx.translation import Translated, translate

MOST_SHARED_BYTES = 227 << 10  # of a block, on the cards that allow the most
_KERNEL_STACK_BYTES, _FUNCTION_STACK_BYTES = 256 << 10, 8 << 20
_INSTRUCTIONS_WORTH_A_THREAD = 20_000  # of warps, in a kernel with no loop
# In characters of LLVM IR. mmcv's sparse convolution has 25 million, which would take minutes.
_MOST_HOST_CODE_TO_OPTIMISE = 10_000_000


class Program:
    """`externals` stand for the functions that no text defines.

    Each is given the address of its result, which its arguments follow, each at its own alignment. An
    exception in one ends the run, and is raised again from `launch` or `call`.
    `write` gets what `printf` prints.
    """

    def __init__(
        self,
        texts: Sequence[str],
        externals: Mapping[str, Callable[[int], None]] | None = None,
        write: Callable[[str], object] = lambda text: print(text, end=""),
    ) -> None:
        self._texts, self._externals, self._write = texts, externals or {}, write
        self.digest = sha256("\0".join(texts).encode()).hexdigest()
        self._linked: Linked | None = None
        self._executables: dict[tuple[str, Mode], Executable] = {}
        self._image = image = Image(*machine.cached(self.digest, lambda: (self.linked.image(), b""))[0])
        self.functions, self.undefined = image.functions, image.undefined
        self._memory = np.zeros(image.size + 256, np.uint8)
        begin = self._memory.ctypes.data + -self._memory.ctypes.data % 256
        self.variables = Region(begin, begin + image.size, "the static variables")
        for offset, content in image.contents:
            ctypes.memmove(begin + offset, bytes.fromhex(content), len(content) // 2)
        for offset, target in image.pointers:
            ctypes.c_int64.from_address(begin + offset).value = begin + target

    @property
    def linked(self) -> Linked:
        """The parsed modules. A program whose machine code is all cached never needs them."""
        if self._linked is None:
            self._linked = Linked(self._texts)
        return self._linked

    def parameters(self, name: str) -> list[tuple[int, int]]:
        """The offset and size of each, in the memory that `launch` or `call` takes. A result comes first."""
        return self._image.parameters[name]

    def variable(self, name: str) -> Region:
        offset, size = self._image.variables[name]
        return Region(
            self.variables.begin + offset, self.variables.begin + offset + size, faults.spoken(name)
        )

    def variable_at(self, address: int) -> tuple[str, Region]:
        """The name and memory of the variable that holds this address."""
        for name, (offset, size) in self._image.variables.items():
            if offset <= address - self.variables.begin < offset + size:
                return name, self.variable(name)
        raise KernelFault(f"{address:#x} is not the address of a variable")

    def function_at(self, pointer: int) -> str:
        """The kernel or function that a pointer in the program's code stands for."""
        number, excess = divmod(pointer - FUNCTION_POINTERS, 16)
        if excess or not 0 <= number < len(self._image.functions):
            raise KernelFault(f"{pointer:#x} is not a pointer to a function")
        return self._image.functions[number]

    def _translate(self, name: str, mode: Mode) -> tuple[object, bytes]:
        function = self.linked.by_name[name]
        assert isinstance(function, Function)
        context, about = translate(self.linked, [function], mode)
        symbol = ENTRY if function.is_kernel else context.symbol(function)
        text = str(context.listing)
        optimise = not mode.checked and (function.is_kernel or len(text) < _MOST_HOST_CODE_TO_OPTIMISE)
        return (symbol, asdict(about)), machine.compile_ir(text, optimise)

    def _executable(self, name: str, mode: Mode, label: str) -> Executable:
        if (name, mode) not in self._executables:
            scheduler()  # whose symbols the code needs
            (symbol, about), code = machine.cached(
                (self.digest, name, mode), partial(self._translate, name, mode)
            )
            loaded, size = machine.Loaded(code), max(map(sum, self.parameters(name)), default=0)
            parts = (
                label or name,
                Translated(**about),
                loaded.address(symbol),
                loaded,
                self.variables.begin,
                size,
            )
            self._executables.setdefault((name, mode), Executable(*parts, self._call_python))
        return self._executables[name, mode]

    def _call_python(self, number: int, arguments: int, run: Run) -> None:
        name = self._image.functions[number]
        if name in self._externals:
            self._externals[name](arguments)
        elif name in printing.BUILT_IN:
            self._write(printing.BUILT_IN[name](run.readable(), arguments))
        else:
            raise Unsupported(f"the CPU cannot run a call of {name}, which no source defines")

    def launch(
        self,
        kernel: str,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        arguments: int,
        regions: Iterable[Region],
        *,
        threads: int = 1,
        forgive_reads: bool = False,
        checks: Checks | None = None,
        label: str = "",
    ) -> str | None:
        """Runs a kernel on up to `threads` of the host's, and raises `KernelFault` if it goes astray.

        `arguments` is the address of its parameters, and `label` is what messages call it. With
        `forgive_reads`, a read outside all regions gives zeros, and the result says where the first one was.
        """
        blocks, size = grid[0] * grid[1] * grid[2], block[0] * block[1] * block[2]
        if checks and not checks.counting:
            mode = Mode(checked=True)
            executable = self._executable(kernel, mode, label)
            own = [
                self.variable(name)._replace(writable=writable)
                for name, writable in executable.about.variables
            ]
        else:
            mode = Mode(size > 1, lanes.row_of(block) if size > 1 else 0, counting=bool(checks))
            executable, own = self._executable(kernel, mode, label), [self.variables]
        about = executable.about
        if about.declared_shared_bytes + shared_bytes > MOST_SHARED_BYTES:
            total = about.declared_shared_bytes + shared_bytes
            raise ValueError(
                f"{executable.name}: {total} bytes of shared memory; the limit is {MOST_SHARED_BYTES}"
            )
        is_long = (
            about.has_loops or blocks * -(-size // 32) * about.instructions > _INSTRUCTIONS_WORTH_A_THREAD
        )
        workers = min(threads, blocks) if is_long and not checks else 1
        shape, allowed = (*grid, *block), Regions([*regions, *own])
        run = Run(
            executable,
            shape,
            shared_bytes,
            _KERNEL_STACK_BYTES,
            arguments,
            allowed,
            workers,
            forgive_reads,
            checks,
        )
        return run.perform(partial(_start_blocks, workers), is_long)

    def call(self, function: str, arguments: int, regions: Regions, label: str = "") -> None:
        """Runs a function that is not a kernel, as one thread. `regions` must hold `self.variables`.

        If a function that runs with the same `regions` has led to this call, its stack may be touched too.
        """
        executable = self._executable(function, Mode(), label)
        run = Run(executable, (1,) * 6, 0, _FUNCTION_STACK_BYTES, arguments, regions)
        outer, regions.stack = regions.stack, run.local_memory()
        if outer:
            regions.add(outer)
        try:
            run.perform(_start_function, interruptible=True)
        finally:
            regions.stack = outer
            if outer:
                regions.remove(outer)


def _start_blocks(workers: int, record: int) -> None:
    if workers > 1:
        from rtkernels.runtime.cpu import threads  # which takes a while, since it imports Numba

        if threads.spread(scheduler().start_blocks_address, record, workers):
            return
    scheduler().start_blocks(record, 0)


def _start_function(record: int) -> None:
    scheduler().start_function(record, 0)
