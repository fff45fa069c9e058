"""`sample`: a weighted sum of interpolated reads."""

from __future__ import annotations

from typing import Any

from rtkernels.ops.declaration import Operator
from rtkernels.ops.sample import rules
from rtkernels.ops.sample.rules import Where

_WHERE = (  # the fields of `Where`
    "Tensor points, Tensor? weights, Tensor? origin, Tensor? batch, Tensor? parameters, "
    "str method, str border, int[] order"
)


def _gather(*_: Any) -> None:
    raise NotImplementedError('sample runs under rtkernels.backend("reference") only')


GATHER = Operator(
    "sample",
    f"Tensor value, {_WHERE}",
    lambda value, *where: rules.check(value, Where(*where)),
    fill=_gather,
)
