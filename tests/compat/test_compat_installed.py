"""Runs installed/check_*.py under `rtkernels run`, against the real packages that the Makefile installs."""

import sys
from pathlib import Path

import pytest
from commands import RTKERNELS, execute

HERE = Path(__file__).parent
# mmrotate refuses the newest mmdet, so that and its mmcv-lite are kept apart from the rest.
NEWEST_MMDET = Path(sys.prefix, "newest-mmdet")


def check(*names, path=()):
    files = [HERE / "installed" / f"check_{name}.py" for name in names]
    result = execute(
        RTKERNELS, "run", "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, path=[*path, HERE]
    )
    assert "skipped" not in result.stdout


def test_openmmlab_research_code_and_transformers():
    check("mmcv_compositions", "mmcv_nms", "memory", "checkpoints", "deform_conv")
    check("mmcv_ops", "mmcv_sources", "mmdet", "mmrotate", "polygons", "research", "transformers")


def test_the_newest_mmdet():
    if not (NEWEST_MMDET / "mmdet-3.3.0.dist-info").exists():
        pytest.fail(f"{NEWEST_MMDET} is missing: `make test` installs it")
    check("mmcv_ops", "mmdet", path=[NEWEST_MMDET])


def test_tracing_and_export_of_every_stand_in():
    check("recording")


def test_the_examples_in_stock_runtimes():
    check("examples")
