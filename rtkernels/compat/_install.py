"""`install`: an import hook that supplies missing extensions, and adjusts their callers as they load.

`rtkernels run` calls it at the start of every Python process, so nothing heavy is imported until one of
the modules named here is.
"""

from __future__ import annotations

import importlib
import multiprocessing
import re
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rtkernels.compat import _import_hooks as hooks
from rtkernels.compat._dota import find_polyiou
from rtkernels.compat._import_hooks import Step, is_stand_in, lazy, stand_in_spec
from rtkernels.compat._loans import dcn_v2_extension, loan_for

_EXTENSIONS = {
    "DCNv3": lazy("_deformable.internimage", "fill_v3"),
    "DCNv4.ext": lazy("_deformable.internimage", "fill_v4"),
    "mmcv._ext": lazy("_mmcv", "fill_extension"),
    "MultiScaleDeformableAttention": lazy("_research", "fill_extension"),
    "groundingdino._C": lazy("_research", "fill_extension"),
}
_SPARSE4D = lazy("_deformable.sparse4d", "fill_extension")  # in whichever package it is copied to
_MENDED = {
    "mmengine.runner.checkpoint": lazy("_openmmlab", "allow_checkpoint_data"),
    "mmcv.runner.checkpoint": lazy("_openmmlab", "allow_checkpoint_data"),
    "mmcv.parallel._functions": lazy("_openmmlab", "mend_scatter"),
    "mmcv.parallel.distributed": lazy("_openmmlab", "mend_distributed"),
}
# Grounded-SAM and others import their checkout of it under a longer name.
_GROUNDINGDINO = "groundingdino.models.GroundingDINO"
_MODELING_FILES = re.compile(
    r"transformers\.models\.\w+\.modeling_\w+"
    r"|ultralytics\.nn\.modules\.transformer"
    r"|rfdetr\.(detr|models\.ops\.modules\.ms_deform_attn)"
)


def _adjust_mmcv(module: ModuleType) -> None:
    if is_stand_in(sys.modules.get("mmcv._ext")):
        lazy("_mmcv", "adjust")(module)


def _evaluate_with_pycocotools(module: ModuleType) -> None:
    """detectron2's fast evaluator is pycocotools' with compiled loops. Mask2Former imports it by name."""
    vars(module)["COCOeval_opt"] = importlib.import_module("pycocotools.cocoeval").COCOeval


def _withdraw_detectron2() -> None:
    # torch first: loading it imports `_detectron2`, which must not be half imported by then.
    importlib.import_module("torch")
    importlib.import_module("rtkernels.compat._detectron2").withdraw()


class _Finder:
    def __init__(self) -> None:
        self.force = False
        self.transformers = False
        self.torchvision = False
        self.cpu = False
        # Another hook may answer by asking every finder again, this one included.
        self._asking = threading.local()

    def __reduce__(self) -> tuple[Callable[..., _Finder], tuple[bool, ...]]:
        return _install_in_worker, (self.force, self.transformers, self.torchvision, self.cpu)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if getattr(self._asking, "name", None) == name:
            return None
        last = name.rpartition(".")[2]
        if fill := _SPARSE4D if last == "deformable_aggregation_ext" else _EXTENSIONS.get(name):
            return (None if self.force else self._find_real(name, path)) or stand_in_spec(name, fill)
        if last == "polyiou":
            return find_polyiou(name, path, self.force)
        if last.startswith("dcn_v2"):
            return self._find_dcn_v2(name, path)
        if name == "detectron2._C" or name.endswith(".detectron2._C"):
            if self.force:
                raise ModuleNotFoundError(
                    f"{name} is hidden by rtkernels.compat.install(force=True)", name=name
                )
            return self._hooked(name, path, before=_withdraw_detectron2)
        if name == "detectron2.evaluation.fast_eval_api" and not hooks.loaded("detectron2._C"):
            return stand_in_spec(name, _evaluate_with_pycocotools)
        if loan := loan_for(name):
            return self._hooked(name, path, around=lambda module: loan(module, self.force))
        return self._hooked(name, path, after=step) if (step := self.step_after(name)) else None

    def _find_dcn_v2(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """The name is also that of a recommender model, so a file is told by what it calls."""
        source = hooks.source_of(real := self._find_real(name, path))
        if "dcn_v2_forward" in source:
            return self._hooked(name, path, around=lambda module: dcn_v2_extension(module, self.force))
        # FairMOT expects it installed, and CenterNet's own copy needs an autograd that torch has dropped.
        if (name == "dcn_v2" and not real) or "dcn_v2_func import" in source:
            return stand_in_spec(name, lazy("_deformable.dcnv2", "fill_module"))
        return real

    def step_after(self, name: str) -> Step | None:
        """What to do to this module once it has loaded. Every step can be repeated."""
        if name == "torch":
            return self._adjust_torch
        if self.torchvision and name == "torchvision.ops.deform_conv":
            return lazy("_torchvision", "serve_deform_conv")
        if self.cpu and name == "rtkernels.cpp_extension.guises":
            return lambda module: setattr(module, "KERNELS_FIRST", True)
        if name == "torch.utils.cpp_extension":
            return self._redirect_builds
        if name.endswith(f"{_GROUNDINGDINO}.bertwarper"):
            return lazy("_research", "mend_text_encoder")
        if name.endswith(f"{_GROUNDINGDINO}.ms_deform_attn"):
            return lazy("_research", "adjust_groundingdino")
        if self.transformers and _MODELING_FILES.fullmatch(name):
            return lazy("_patching.files", "patch_file")
        if name.startswith("mmcv.ops."):
            return _adjust_mmcv
        return _MENDED.get(name)

    def _adjust_torch(self, torch: ModuleType) -> None:
        importlib.import_module("rtkernels.compat._detectron2").register(force=self.force)
        (lazy("_cpu_mode", "enable") if self.cpu else lazy("_no_gpu", "advise"))(torch)

    def _redirect_builds(self, module: ModuleType) -> None:
        importlib.import_module("rtkernels.compat._runtime_builds").redirect(module, self.force)

    def _find_real(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        self._asking.name = name
        try:
            return hooks.find_elsewhere(name, path, self)
        finally:
            self._asking.name = None

    def _hooked(self, name: str, path: Sequence[str] | None, **steps: Any) -> ModuleSpec | None:
        spec = self._find_real(name, path)
        if spec and spec.loader:
            spec.loader = hooks.HookedLoader(spec.loader, **steps)  # type: ignore[assignment]
        return spec


_FINDER = _Finder()


def _install_in_worker(force: bool, transformers: bool, torchvision: bool, cpu: bool) -> _Finder:
    install(force=force, transformers=transformers, torchvision=torchvision, cpu=cpu)
    return _FINDER


def _displace(name: str) -> None:
    """Put our stand-in wherever an extension that has already loaded is held."""
    real = sys.modules.get(name)
    if real is None or is_stand_in(real):
        return
    sys.modules[name] = ours = hooks.made(name, _EXTENSIONS[name])
    for module in list(sys.modules.values()):
        # Not vars(): that would wake the modules that load on first touch.
        if issubclass(type(module), ModuleType):
            members = object.__getattribute__(module, "__dict__")
            members.update({key: ours for key, member in list(members.items()) if member is real})


def install(
    *, force: bool = False, transformers: bool = False, torchvision: bool = False, cpu: bool = False
) -> None:
    """Supply the compiled extensions that detection code expects, in this process and its workers.

    These are `mmcv._ext`, `MultiScaleDeformableAttention`, `groundingdino._C`, detectron2's rotated and
    deformable operators, DCNv2 to DCNv4 and Sparse4D's. Call it before importing the code that needs them.
    A second call is harmless, and an option stays on once given.

    Args:
        force: Stand in for a real extension too. By default one that exists is left alone.
        transformers: Also move every model of transformers, ultralytics and rfdetr, as `patch` does one.
        torchvision: Also serve torchvision's `deform_conv2d`, for eager calls on CPU tensors.
        cpu: Answer with the CPU whatever the program asks of CUDA, as `rtkernels run --cpu` does.
    """
    _FINDER.force |= force
    _FINDER.transformers |= transformers
    _FINDER.torchvision |= torchvision
    _FINDER.cpu |= cpu
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    # multiprocessing pickles this table into every worker that it spawns. mmrotate's evaluation spawns some,
    # and started from a notebook they would fail to import it and be replaced for ever.
    vars(multiprocessing.current_process())["_config"]["rtkernels"] = _FINDER
    if _FINDER.force:
        for name in _EXTENSIONS:
            _displace(name)
    for name, module in list(sys.modules.items()):
        if module is not None and (step := _FINDER.step_after(name)):
            step(module)
