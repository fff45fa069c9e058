"""The `Record`s that the operators' folders define, looked up by name, function or workload."""

from __future__ import annotations

from functools import cache

from rtkernels.ops import registry
from rtkernels.verify.calls import Call
from rtkernels.verify.record import Record


@cache
def records() -> dict[str, Record]:
    """By name. It is always the same dict, so a test can add a record to it."""
    return {record.name: record for record in registry.defined_in("record", Record)}


def functions() -> dict[str, Record]:
    """The record of each public function."""
    return {function: record for record in records().values() for function in record.functions}


def record_of(function: str) -> Record:
    if function not in (known := functions()):
        raise ValueError(
            f"there is no record of an operator {function!r}; expected one of {', '.join(known)}"
        )
    return known[function]


def workload(name: str) -> Call:
    """Seeded inputs with the shapes and sampling patterns of a real detector."""
    known = {label: build for record in records().values() for label, build in record.workloads.items()}
    if name not in known:
        raise ValueError(f"there is no workload {name!r}; expected one of {', '.join(known)}")
    return known[name]()
