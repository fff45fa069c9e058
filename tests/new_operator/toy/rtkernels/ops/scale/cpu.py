from typing import NamedTuple

from rtkernels.runtime.cpu.kernel import cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer


class Scaling(NamedTuple):
    input: int
    factor: float
    out: int


@cpu_kernel(Scaling)
def _scale(dtype):
    def body(task, worker, args):
        Pointer(args.out, dtype)[task] = Pointer(args.input, dtype)[task].to("float64") * args.factor

    return body


def forward(host, args, out):
    _scale(out.dtype).run(host, out.size, 1, Scaling(args.input, args.factor, out))
