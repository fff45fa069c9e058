"""Run one config of every family of mmrotate, mmdet and mmdet3d under `install()`: train a step, predict.

Each family runs in a forked process on the CPU, taking the branches that are kept for CUDA. Nothing is
downloaded. Results are added to a file of JSON lines as they come, and a family's last line counts.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

import rtkernels.compat
from rtkernels.ops.boxes import cpu_soft_nms

# Each with the script that runs its configs, and the modules that all of them would load.
ZOOS = {
    "mmrotate": ("zoo_models", "mmrotate.models", "mmrotate.structures", "mmdet.engine"),
    "mmdet": ("zoo_models", "mmdet.engine"),
    "mmdet3d": ("zoo_models_3d", "mmdet3d.models", "mmdet3d.engine", "mmdet.engine"),
}
NOT_FAMILIES = ("_base_", "common", "benchmark", "monoflex")  # MonoFlex's folder has no config.
# A family's config is the one with the shortest name, among those whose name has this in it.
CHOICES = {
    "mmrotate/rotated_rtmdet": "tiny",
    "mmdet/cascade_rpn": "faster",
    "mmdet/centernet": "r18-dcnv2",
    "mmdet/dcn": "dconv",
    "mmdet/dcnv2": "mdconv",
    "mmdet/detectors": "detectors_",
    "mmdet/gcnet": "gcb",
    "mmdet/lad": "lad_r50",
    "mmdet/libra_rcnn": "faster",
    "mmdet/nas_fpn": "nasfpn",
    "mmdet/pisa": "faster",
    "mmdet/pvt": "pvt-t",
    "mmdet/qdtrack": "mot17",
    "mmdet/retinanet": "r50",
    "mmdet/rtmdet": "tiny",
    "mmdet/sort": "sort_",
    "mmdet/strongsort": "strongsort_",
    "mmdet/yolox": "yolox_s",
    "mmdet3d/dynamic_voxelization": "pointpillars",
    "mmdet3d/nuimages": "mask-rcnn",
    "mmdet3d/paconv": "cuda",
    "mmdet3d/pgd": "kitti",
    "mmdet3d/pointpillars": "kitti",
}
SIDE = 128
# These models need larger images.
SIDES = {"ssd300": 300, "reid": 256, "sasm": 384}


def configs_of(zoo: str) -> Path:
    return Path(importlib.import_module(zoo).__file__).parent / ".mim" / "configs"


def families(zoo: str) -> list[str]:
    folders = sorted(configs_of(zoo).iterdir())
    return [f"{zoo}/{each.name}" for each in folders if each.is_dir() and each.name not in NOT_FAMILIES]


def config_of(name: str) -> Path:
    zoo, _, rest = name.partition("/")
    if zoo not in ZOOS or not (path := configs_of(zoo) / rest).exists():
        sys.exit(f"{name} is neither a family, such as mmdet/dcn, nor a config, such as mmdet/dcn/NAME.py")
    if path.is_file():
        return path
    configs = [each for each in path.glob("*.py") if CHOICES.get(name, "") in each.name]
    return min(configs, key=lambda each: (len(each.name), each.name))


def refuse_download(url: str, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"needs a download: {url}")


def act_as_on_cuda(met: set[str]) -> None:
    """Make the code that chooses a compiled operator see CUDA tensors, and note what it calls in `met`."""
    from mmcv import _ext
    from mmcv.ops import multi_scale_deform_attn

    def asked_by_chooser(*_: Any) -> bool:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return caller.endswith(("multi_scale_deform_attn", "losses.focal_loss"))

    def noting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            met.add(name)
            return function(*args, **kwargs)

        return call

    def note_layer(layer: torch.nn.Module, *_: Any) -> None:
        met.update(kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("mmcv.ops."))

    torch.Tensor.is_cuda, torch.cuda.is_available = property(asked_by_chooser), asked_by_chooser
    multi_scale_deform_attn.IS_CUDA_AVAILABLE = True
    torch.Tensor.cuda = lambda self, *args, **kwargs: self  # SASM's loss calls it, and so needs --cpu.
    torch.nn.modules.module.register_module_forward_hook(note_layer)
    for name, function in list(vars(_ext).items()):
        if not name.startswith("__"):
            setattr(_ext, name, noting(name, function))
    # mmcv's wrappers of these are replaced whole, so they never reach its extension.
    for owner, name in (rtkernels, "nms_quadri"), (cpu_soft_nms, "soft_nms"), (cpu_soft_nms, "nms_match"):
        setattr(owner, name, noting(name, getattr(owner, name)))


def run_in_child(zoo: str, config: Path, log: Path, parent: Connection) -> None:
    train_and_predict = importlib.import_module(ZOOS[zoo][0]).train_and_predict
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    met: set[str] = set()
    act_as_on_cuda(met)
    error = None
    try:
        train_and_predict(config, next((side for key, side in SIDES.items() if key in config.name), SIDE))
    except Exception as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {' '.join(str(raised).split())[:300]}"
    parent.send({"error": error, "operators": sorted(met), "cpu_seconds": round(time.process_time(), 1)})


def run(zoo: str, config: Path, log: Path, seconds: float) -> dict[str, Any]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run_in_child, args=(zoo, config, log, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else {"error": f"took more than {seconds} s"}
    except EOFError:
        return {"error": "its process died"}
    finally:
        child.join(1)
        child.kill()


def prepare(zoos: list[str]) -> None:
    """Load once what every child would."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.hub.download_url_to_file = refuse_download
    torch.set_num_threads(1)
    rtkernels.compat.install()
    for name in ["torch._dynamo", *(name for zoo in zoos for name in ZOOS[zoo])]:
        importlib.import_module(name)
    rtkernels.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="such as mmdet3d, mmdet/dcn or mmdet/dcn/NAME.py (default: all zoos)"
    )
    parser.add_argument("--into", type=Path, default=Path("build/zoos"), help="folder for results and logs")
    parser.add_argument("--resume", action="store_true", help="leave out those that have passed")
    parser.add_argument("--seconds", type=float, default=300, help="time limit for each")
    options = parser.parse_args()
    names = options.names or [*ZOOS]
    zoos = [zoo for zoo in ZOOS if any(name.partition("/")[0] == zoo for name in names)]
    prepare(zoos)

    options.into.mkdir(parents=True, exist_ok=True)
    file = options.into / "results.jsonl"
    lines = file.read_text().splitlines() if file.exists() else []
    results = {result["name"]: result for result in map(json.loads, lines)}
    names = [each for name in names for each in (families(name) if name in ZOOS else [name])]
    chosen = {name: config_of(name) for name in names}
    for name, config in chosen.items():
        if options.resume and name in results and not results[name]["error"]:
            continue
        log = options.into / f"{name.replace('/', '.')}.log"
        outcome = run(name.partition("/")[0], config, log, options.seconds)
        results[name] = {"name": name, "config": config.name, **outcome}
        with file.open("a") as out:
            print(json.dumps(results[name]), file=out)
        print(f"{name}: {results[name]['error'] or 'runs'}", flush=True)

    for zoo in zoos:
        errors = [results[name]["error"] for name in chosen if name.startswith(f"{zoo}/")]
        print(f"{zoo}: {errors.count(None)} of {len(errors)} run")
    return any(results[name]["error"] for name in chosen)


if __name__ == "__main__":
    sys.exit(main())
