"""Runs PTX on the CPU, by translating it to LLVM. docs/translator.md explains how.

syntax, parser, linking      read the text, and resolve its names
flow, lanes, stops           order the blocks, and find where lanes part and where threads wait
translation, lowering        write LLVM, with `instructions/` for the meanings and `access` for memory
machine                      compiles, caches and loads it
program, run, support/       launch it, schedule its threads, and check what it touches
"""

from rtkernels.runtime.errors import KernelFault, Unsupported
from rtkernels.runtime.ptx.program import MOST_SHARED_BYTES, Program
from rtkernels.runtime.ptx.regions import Region, Regions
from rtkernels.runtime.ptx.run import Checks

__all__ = ["MOST_SHARED_BYTES", "Checks", "KernelFault", "Program", "Region", "Regions", "Unsupported"]
