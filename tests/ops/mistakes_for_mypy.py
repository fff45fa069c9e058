# mypy: warn-unused-ignores
"""mypy checks this file with the source. Each ignored line is a mistake, which mypy must go on seeing."""

from torch import Tensor

from rtkernels.ops.attention import FUSED, PLAIN, PlainArgs
from rtkernels.ops.boxes import NmsArgs
from rtkernels.ops.deform_conv import ConvolveArgs
from rtkernels.ops.roi_align import PoolArgs
from rtkernels.ops.roi_align.rules import Pooling
from rtkernels.torch.binding import call


def swapped(x: Tensor, optional: Tensor | None, pooling: Pooling, plain: PlainArgs[Tensor]) -> None:
    call(PLAIN, plain)  # this one is right
    call(FUSED, plain)  # type: ignore[misc]
    PlainArgs[Tensor](x, (2, 4), None, x, x)  # type: ignore[arg-type]
    PlainArgs[Tensor](x, None, (2, 4), x, x, "discrete", (3, 6))  # type: ignore[arg-type]
    PoolArgs[Tensor](x, [x], pooling)  # type: ignore[arg-type]
    NmsArgs[Tensor](x, x, optional, 0.5)  # type: ignore[arg-type]
    ConvolveArgs[Tensor](x, x, optional, x, None, (1, 1), (0, 0), (1, 1))  # type: ignore[arg-type]
    print(plain.sampling_offsets)  # type: ignore[attr-defined]
