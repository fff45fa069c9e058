"""Turns LLVM IR into machine code for this CPU, keeps it on disk, and loads it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from rtkernels.runtime import caches, forks

_CACHE = "translated"


@cache
def _cpu() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _target(level: int) -> Any:
    """Set up as Numba's is, so that it loads wherever Numba's code does."""
    name, features = _cpu()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, level, relocation, "jitdefault", jit=True)


def compile_ir(text: str, optimise: bool) -> bytes:
    with forks.postponed:
        machine = _target(2 if optimise else 0)
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            if optimise:
                options = llvm.create_pipeline_tuning_options(speed_level=2)
                options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = False
                builder = llvm.create_pass_builder(machine, options)
                builder.getModulePassManager().run(module, builder)
            return machine.emit_object(module)


class Loaded:
    """Machine code in memory, for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        with forks.postponed:
            empty = llvm.parse_assembly("")
            empty.triple = llvm.get_process_triple()
            self._engine = llvm.create_mcjit_compiler(empty, _target(0))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return self._engine.get_global_value_address(symbol)

    def share(self, symbol: str) -> None:
        """Lets code that is loaded later use this symbol."""
        llvm.add_symbol(symbol, self.address(symbol))


@cache
def _translator() -> str:
    """Changes with anything that the machine code depends on, other than its PTX."""
    files = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
    about = repr((_cpu(), llvm.get_process_triple(), llvm.llvm_version_info)).encode()
    return sha256(b"\0".join([about, *map(Path.read_bytes, files)])).hexdigest()


def cached(about: object, make: Callable[[], tuple[Any, bytes]]) -> tuple[Any, bytes]:
    """`make` gives data for JSON, and machine code. The `repr` of `about` must say what they depend on."""
    name = sha256(repr((_translator(), about)).encode()).hexdigest()
    if not (stored := caches.load(_CACHE, name)):
        data, code = make()
        caches.store(_CACHE, name, stored := zlib.compress(json.dumps(data).encode() + b"\n" + code, 1))
    described, _, code = zlib.decompress(stored).partition(b"\n")
    return json.loads(described), code
