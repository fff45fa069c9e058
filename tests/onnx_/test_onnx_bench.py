"""The benchmark's ONNX contenders compute the same thing."""

import pytest

from rtkernels._bench import onnx as suite
from rtkernels._measure import workloads
from rtkernels._measure.timing import relative_error

SMALL = {
    "attention": lambda: workloads.attention(((4, 5), (2, 3)), 2, 7, heads=3, channels=8),
    "roi": lambda: workloads.roi(boxes=12, channels_last=False, channels=5, side=32),
}


@pytest.mark.parametrize("name", SMALL)
def test_contenders_agree(monkeypatch, name):
    monkeypatch.setitem(workloads.WORKLOADS, "small", SMALL[name])
    direct, *others = (run() for run in suite._contest("small").contenders.values())
    assert len(others) == 4
    assert max(relative_error(result, direct) for result in others) < 1e-5
