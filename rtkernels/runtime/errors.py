"""What can go wrong with CUDA source."""


class CompileError(RuntimeError):
    """The compiler's log is the message."""


class Unsupported(CompileError):
    """Valid CUDA that cannot run on the CPU. The message names what is missing, and where."""


class KernelFault(RuntimeError):
    """The kernel did something that would be undefined on a GPU."""
