"""Every record's examples as test parameters, and a call as a function of its tensors."""

import functools
import itertools
from dataclasses import replace

import oracle
import pytest
import torch

import rtkernels
from rtkernels.verify import verifier
from rtkernels.verify.calls import listed
from rtkernels.verify.records import record_of, records


def _parameters(cases_of):
    named = {
        f"{name}{i}": case for name, record in records().items() for i, case in enumerate(cases_of(record))
    }
    return pytest.mark.parametrize("case", named.values(), ids=named)


def _with_gradients(record):
    return [case for case in record.examples if case.call().differentiable]


every_case = _parameters(lambda record: record.cases)
every_example = _parameters(lambda record: record.examples)
differentiable = _parameters(_with_gradients)
of_any_order = _parameters(lambda record: record.examples if record.any_order else [])
of_known_size = _parameters(lambda record: [] if record.selects else record.examples)
one_per_operator = _parameters(lambda record: (_with_gradients(record) or record.examples)[:1])

hardware = pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def resized(case, *counts):
    """With other values, and these counts for the last of the sizes that vary."""
    return replace(case, seed=case.seed + 1, **dict(zip(case.varying[::-1], counts[::-1], strict=False)))


class _Name(str):
    __repr__ = str.__str__


def as_module(call, keys=None):
    """Takes the call's tensors, or those at `keys`. The settings are literals, as in a user's source."""
    names = (_Name(f"x{i}") for i in itertools.count())
    written = call.map(lambda _: next(names), ints=True)
    arguments = [*map(repr, written.args), *(f"{name}={x!r}" for name, x in written.kwargs.items())]
    scope = {"rtkernels": rtkernels} | {f"x{i}": x for i, x in enumerate(call.tensors())}
    taken = [
        name for key, x in written.arguments.items() if keys is None or key in keys for name in listed(x)
    ]
    parameters = ", ".join(name for name in taken if isinstance(name, _Name))
    exec(f"def forward(self, {parameters}): return rtkernels.{call.function}({', '.join(arguments)})", scope)
    return type("Model", (torch.nn.Module,), {"forward": scope["forward"]})()


def through(model, call):
    """The outputs and gradients of something that takes the call's tensors."""
    return verifier.results(
        call, lambda *args, **kwargs: model(*replace(call, args=args, kwargs=kwargs).tensors())
    )


def assert_close(found, expected):
    for a, b in zip(listed(found), listed(expected), strict=True):
        (oracle.assert_close if a.is_floating_point() else oracle.assert_identical)([a.cpu()], [b.cpu()])


def assert_right(call, found=None):
    """Outputs and gradients, against the float64 reference."""
    found = verifier.results(call) if found is None else found
    assert_close(found, verifier.oracle(call))
    return found


def result_dtype(call):
    """The first argument's. Rows that are only picked come unrounded, in a dtype that holds them all."""
    dtypes = [x.dtype for x in call.tensors()]
    return functools.reduce(torch.promote_types, dtypes) if record_of(call.function).selects else dtypes[0]


def forward_only(call):
    return replace(call, differentiable=())
