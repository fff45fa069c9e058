"""What mmcv reports about how it was compiled."""


def get_compiler_version() -> str:
    return "none (rtkernels)"


def get_compiling_cuda_version() -> str:
    return "none (rtkernels)"


FUNCTIONS = (get_compiler_version, get_compiling_cuda_version)
