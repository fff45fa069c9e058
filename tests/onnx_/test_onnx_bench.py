"""The benchmark's ONNX contenders compute the same thing."""

import pytest

from rtkernels.cli.suites import onnx as suite
from rtkernels.ops.attention import record as attention
from rtkernels.ops.boxes.record import Suppression
from rtkernels.ops.roi_align import record as roi_align
from rtkernels.tune.timing import relative_error

SMALL = {
    "attention": lambda: attention.realistic(((4, 5), (2, 3)), 2, 7, heads=3, channels=8),
    "roi": lambda: roi_align.realistic(boxes=12, channels_last=False, channels=5, side=32),
}


@pytest.mark.parametrize("name", SMALL)
def test_contenders_agree(name):
    direct, *others = (run() for run in suite.compare(SMALL[name]()).contenders.values())
    assert len(others) == 4
    assert max(relative_error(result, direct) for result in others) < 1e-5


def test_nms_contenders_agree():
    direct, standard, *_ = (
        run() for run in suite.compare_boxes(Suppression(boxes=40).call()).contenders.values()
    )
    assert 1 < len(direct) < 40 and (standard == direct).all()
