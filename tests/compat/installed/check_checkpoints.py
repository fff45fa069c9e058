"""mmengine's checkpoints open under torch's safe loader, which stays on."""

import pickle

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.model import BaseModel
from mmengine.runner import Runner, load_checkpoint


class Line(BaseModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, x, mode):
        return {"loss": self.layer(torch.stack(x)).square().mean()}


def runner(folder, epochs, **options):
    return Runner(
        Line(),
        str(folder),
        train_dataloader={"dataset": [{"x": torch.ones(1)}] * 2, "sampler": {"type": "DefaultSampler"}},
        train_cfg={"by_epoch": True, "max_epochs": epochs},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}},
        param_scheduler=[{"type": "LinearLR", "end": 2}, {"type": "MultiStepLR", "milestones": [1]}],
        default_scope=None,
        experiment_name=f"{folder.name}-{epochs}",
        **options,
    )


def test_training_resumes_and_testing_loads(tmp_path):
    first = runner(tmp_path, 1)
    first.message_hub.update_info("best_score", np.float64(0.5))
    first.message_hub.update_info("classes", np.array(["plane", "ship"]))
    first.message_hub.update_info("nothing", np.zeros(0))
    trained = first.train()

    second = runner(tmp_path, 2, resume=True)
    second.train()
    assert second.iter == 4 and second.message_hub.get_info("best_score") == 0.5
    assert len(second.message_hub.get_scalar("train/loss").data[0]) == 4

    model = Line()
    load_checkpoint(model, str(tmp_path / "epoch_1.pth"))
    assert torch.equal(model.layer.weight, trained.layer.weight)


class Rebuilt:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize(
    "other",
    [
        Rebuilt(print, ()),
        Rebuilt(getattr, (HistoryBuffer, "update")),
        Rebuilt(getattr, (np.ndarray, "min")),
        np.array([None]),
    ],
)
def test_anything_else_is_still_refused(other, tmp_path):
    torch.save({"state_dict": {}, "meta": other}, tmp_path / "other.pth")
    with pytest.raises(pickle.UnpicklingError):
        load_checkpoint(Line(), str(tmp_path / "other.pth"))


def test_the_programs_own_safe_globals_are_left_alone(tmp_path):
    path, before = tmp_path / "own.pth", set(torch.serialization.get_safe_globals())
    torch.save({"state_dict": {}, "meta": np.zeros(2)}, path)
    load_checkpoint(Line(), str(path))
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path)

    torch.save({"state_dict": {}, "meta": Rebuilt(getattr, (np.ndarray, "min"))}, path)
    with torch.serialization.safe_globals([getattr, np.ndarray]):
        assert load_checkpoint(Line(), str(path))["meta"] is np.ndarray.min
        assert torch.load(path)["meta"] is np.ndarray.min
    assert set(torch.serialization.get_safe_globals()) == before
