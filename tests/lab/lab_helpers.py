"""Inputs and Numba functions that several of the lab's tests use."""

import dataclasses
import math

import numba

from rtkernels import lab
from rtkernels.ops.attention.record import Attention
from rtkernels.verify.records import records

ATTENTION = Attention(queries=9, placement="borders")
STORE = "if (query.active)"  # the one line of built-in source that these tests rely on


def before_the_store(statement):
    return lab.source("attention_forward.cu").edit(STORE, f"{statement} {STORE}")


def line_of(text, source):
    return source[: source.index(text)].count("\n") + 1


def gradients(call, function=None):
    return [x.detach() for x in call.runner(True, function)()]


def keep_cases(monkeypatch, name, wanted):
    """Leaves an operator's record only some of its cases, to save time."""
    record = records()[name]
    monkeypatch.setitem(records(), name, dataclasses.replace(record, cases=[*filter(wanted, record.cases)]))


@numba.njit
def corners(x, y, height, width):
    """Each pixel of a bilinear sample: its index, weight, and the weight's slopes."""
    found = []
    if abs(x) < 1e6 and abs(y) < 1e6:
        left, top = math.floor(x), math.floor(y)
        for row in (top, top + 1):
            for column in (left, left + 1):
                if 0 <= row < height and 0 <= column < width:
                    across, down = 1 - abs(x - column), 1 - abs(y - row)
                    slopes = (1 if column > left else -1) * down, (1 if row > top else -1) * across
                    found.append((row * width + column, across * down, *slopes))
    return found
