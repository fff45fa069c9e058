"""Which of our headers stands for an #include of torch's, pybind11's, Thrust's or the system's."""

from __future__ import annotations

import re
from collections.abc import Set
from functools import cache
from pathlib import Path

from rtkernels.runtime.cuda.toolkit import OWN_HEADERS

TORCH = "rtkernels/torch/all.h"
_CUB, _THRUST = "rtkernels/algorithms/cub.h", "rtkernels/algorithms/thrust.h"
# Every file has CUDA's runtime already. The others are often included and seldom used, so they are empty, and
# what a source lacks is reported where it is used.
_EMPTY = """
    cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h device_functions.h vector_types.h
    vector_functions.h driver_types.h device_atomic_functions.h math_functions.h cuda_profiler_api.h
    cublas_v2.h cublas.h cusparse.h cusolverDn.h curand.h
    Python.h unistd.h windows.h Windows.h malloc.h memory.h stdarg.h ctype.h errno.h fcntl.h signal.h
    pthread.h cstdarg cctype cerrno fstream istream filesystem thread future condition_variable list
    valarray bitset typeinfo typeindex locale regex any variant execution
"""
_STAND_INS = {
    r"(torch|ATen|c10|caffe2|TH|THC|pybind11)/.*|bits/stdc\+\+\.h": TORCH,
    r"cub/(cub\.cuh|device/.*)": _CUB,
    r"thrust/.*": _THRUST,
    rf"sys/.*|{'|'.join(map(re.escape, _EMPTY.split()))}": "",
}
# Real headers bring these along. To save time, each is read only if the source has such a word.
_WITH_TORCH = {
    "cuda_fp16.h": r"_*half2?|__\w+2half\w*|__half2\w+|__nv_half\w*",
    "cuda_bf16.h": r"(__)?nv_bfloat162?|__\w+2bfloat16\w*|__bfloat162\w+",
    "map": r"(unordered_)?(map|set|multiset)",
    "queue": r"(priority_)?queue|deque|stack",
    "chrono": "chrono",
    "random": "mt19937|default_random_engine|random_device",
    "mutex": "mutex|once_flag",
    "atomic": "atomic",
    "complex": "complex",
    TORCH: "",
    "rtkernels/torch/complex.h": r"complex|AT_DISPATCH_\w*COMPLEX\w*",
    "rtkernels/torch/tensor_info.h": "(get)?TensorInfo|canUse32BitIndexMath|GET_BLOCKS|CUDA_KERNEL_LOOP",
    "rtkernels/torch/blas.h": r"cublas[A-Z]\w*|TH\w+Blas_\w+|getCurrentCUDABlasHandle",
    "rtkernels/torch/functional.h": "functional",
    "rtkernels/torch/pybind.h": "py|pybind11|PYBIND11_MODULE",
    "rtkernels/torch/pybind_arrays.h": "array_t",
    "rtkernels/torch/autograd.h": "autograd|IValue",
}
_CUB_WITHIN_KERNELS = {
    "cub/block/block_reduce.cuh": "BlockReduce",
    "cub/block/block_scan.cuh": "BlockScan",
    "cub/block/block_load.cuh": "BlockLoad",
    "cub/block/block_store.cuh": "BlockStore",
    "cub/block/block_exchange.cuh": "BlockExchange",
    "cub/block/block_radix_sort.cuh": "BlockRadixSort",
    "cub/block/block_merge_sort.cuh": "BlockMergeSort",
    "cub/block/block_histogram.cuh": "BlockHistogram",
    "cub/block/block_discontinuity.cuh": "BlockDiscontinuity",
    "cub/warp/warp_reduce.cuh": "WarpReduce",
    "cub/warp/warp_scan.cuh": "WarpScan",
    "cub/util_ptx.cuh": r"Shuffle(Up|Down|Index)",
    "cub/util_type.cuh": "KeyValuePair|Uninitialized",
}


@cache
def stand_in(name: str) -> str | None:
    """Our header for this name, "" if it needs none, or None if it is not ours to answer."""
    return next((own for pattern, own in _STAND_INS.items() if re.fullmatch(pattern, name)), None)


@cache
def is_ours(name: str) -> bool:
    return (OWN_HEADERS / name).is_file()


def is_of_the_system(folder: str) -> bool:
    """Whether an include path leads to headers that ours replace."""
    return any(
        Path(folder, name).is_file() for name in ("stdio.h", "cuda_runtime.h", "Python.h", "ATen/ATen.h")
    )


def opening(included: Set[str], words: Set[str]) -> list[str]:
    """The headers that come before a source's first line, where its macros cannot reach them."""
    text = "\n".join(words)

    def wanted(table: dict[str, str]) -> list[str]:
        return [name for name, word in table.items() if not word or re.search(f"(?m)^(?:{word})$", text)]

    headers = ["rtkernels/extension.h", *sorted({"cuda_fp16.h", "cuda_bf16.h"} & included)]
    headers += wanted(_WITH_TORCH) if TORCH in included else []
    headers += wanted(_CUB_WITHIN_KERNELS) if _CUB in included else []
    return list(dict.fromkeys(headers + sorted(included)))
