"""The binding for torch. Importing it registers the `rtkernels::*` operators; its contents are private."""

from rtkernels.ops.declaration import declared_operators
from rtkernels.torch.registration import register

__all__: list[str] = []

for _operator in declared_operators():
    register(_operator)
