from functools import cache

from rtkernels.ops.tuning import launch_table
from rtkernels.runtime.cuda.launch import CudaKernel, blocks_for
from rtkernels.runtime.cuda.source import C_TYPES

LAUNCH = {"scale_threads": 64}


@cache
def _kernel(dtype, variant):
    return CudaKernel("scale.cu", "scale", {"VALUE_T": C_TYPES[dtype], "REAL_T": "double"}, variant)


def forward(host, args, out):
    threads, count = launch_table(host.variant)["scale_threads"], out.size
    _kernel(out.dtype, host.variant).launch(
        host, blocks_for(count, threads), threads, args.input, args.factor, out, count
    )
