"""The packages' own training loops build new networks."""

import zipfile
from pathlib import Path

import pytest
import torch
import ultralytics
from tiny_wrappers import PACKAGES, build, network_of, on_rtkernels, rfdetr_options, train

from rtkernels.compat import patch

pytestmark = pytest.mark.filterwarnings("error:rtkernels")


def from_checkpoint(package):
    """ultralytics builds the new network at another moment for a checkpoint than for a configuration."""
    build(package).save("rtdetr-tiny.pt")
    return ultralytics.RTDETR("rtdetr-tiny.pt")


@pytest.mark.parametrize(
    ("package", "make"), [*((x, build) for x in PACKAGES), ("ultralytics", from_checkpoint)]
)
def test_a_patch_lasts_through_training(package, make, monkeypatch):
    wrapper, other = make(package), build(package)
    before, handle = network_of(wrapper), patch(wrapper)
    with monkeypatch.context() as during:
        during.setattr(torch.nn.functional, "grid_sample", lambda *_, **__: pytest.fail("not on rtkernels"))
        train(wrapper)
        if package == "rfdetr":
            wrapper.evaluate(**rfdetr_options())
    assert network_of(wrapper) is not before
    assert on_rtkernels(wrapper) and not on_rtkernels(other)

    checkpoints = [zipfile.ZipFile(path) for path in Path("runs").rglob("*.pt*")]
    pickles = [file.read(name) for file in checkpoints for name in file.namelist() if name.endswith(".pkl")]
    assert pickles and not any(b"restore_patched" in pickled for pickled in pickles)
    handle.undo()
    assert not on_rtkernels(wrapper)


def test_training_that_fails_leaves_this_model_patched_and_no_other():
    wrapper, other = from_checkpoint("ultralytics"), build("ultralytics")
    patch(wrapper)

    def interrupt(trainer):
        raise KeyboardInterrupt

    wrapper.add_callback("on_train_start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(wrapper)
    assert on_rtkernels(wrapper) and not on_rtkernels(other)
