"""When `install` steps in and when it stays out. Each case needs a new process and made-up packages."""

import sys

from commands import execute, write

# Python stands in for compiled code: what makes an extension real is that an import finds it.
REAL_EXTENSIONS = {
    "MultiScaleDeformableAttention.py": "REAL = True",
    "mmcv/__init__.py": "",
    "mmcv/_ext.py": "REAL = True",
    "mmcv/ops/diff_iou_rotated.py": "from mmcv import _ext as ext_module\ndiff_iou_rotated_2d = 'own'",
    "groundingdino/__init__.py": "",
    "groundingdino/_C.py": "REAL = True",
    "detectron2/__init__.py": "",
    "detectron2/_C.py": """
        import torch

        library = torch.library.Library("detectron2", "DEF")
        library.define("nms_rotated(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        library.impl("nms_rotated", lambda *_: torch.tensor([-1]), "CompositeImplicitAutograd")
    """,
}
GROUNDINGDINO_CALLER = {
    "groundingdino/__init__.py": "",
    "groundingdino/models/GroundingDINO/ms_deform_attn.py": """
        try:
            from groundingdino import _C
        except ImportError:
            pass
        multi_scale_deformable_attn_pytorch = "own"
    """,
}


def run_script(folder, files, script):
    write(folder, files | {"script.py": script})
    assert execute(sys.executable, "script.py", cwd=folder).stderr == ""


def test_install_imports_nothing_heavy_and_twice_is_once(tmp_path):
    script = """
        import importlib.util, sys
        from rtkernels.compat import install

        install()
        finders = list(sys.meta_path)
        install()
        assert sys.meta_path == finders
        assert importlib.util.find_spec("MultiScaleDeformableAttention").origin == "rtkernels.compat"
        assert importlib.util.find_spec("detectron2") is None
        assert not {"torch", "numba", "cupy", "mmcv", "transformers"} & set(sys.modules)
    """
    # A build leaves folders like this one behind, and Python would import it as an empty package.
    run_script(tmp_path, {"MultiScaleDeformableAttention/notes.txt": ""}, script)


def test_real_extensions_are_left_alone_until_forced(tmp_path):
    script = """
        from rtkernels.compat import install

        install()
        import detectron2._C
        import torch
        import MultiScaleDeformableAttention as attention
        from groundingdino.models.GroundingDINO import ms_deform_attn as dino
        from mmcv.ops import diff_iou_rotated as iou

        def kept():
            return torch.ops.detectron2.nms_rotated(torch.ones(1, 5), torch.ones(1), 0.5).item()

        install()
        assert attention.REAL and dino._C.REAL and iou.ext_module.REAL and kept() == -1
        assert dino.multi_scale_deformable_attn_pytorch == iou.diff_iou_rotated_2d == "own"

        install(force=True)
        for extension in (attention, dino._C, iou.ext_module):
            assert extension.__spec__.origin == "rtkernels.compat" and extension.ms_deform_attn_forward
        assert callable(dino.multi_scale_deformable_attn_pytorch) and callable(iou.diff_iou_rotated_2d)
        assert kept() == 0
    """
    run_script(tmp_path, REAL_EXTENSIONS | GROUNDINGDINO_CALLER, script)


def test_force_hides_extensions_that_would_not_load(tmp_path):
    broken = {name: "raise OSError('undefined symbol')" for name in REAL_EXTENSIONS if "init" not in name}
    script = """
        from rtkernels.compat import install

        install(force=True)
        import MultiScaleDeformableAttention, groundingdino._C, mmcv._ext, torch

        try:
            from detectron2 import _C
        except ImportError:
            assert torch.ops.detectron2.box_iou_rotated
        else:
            raise AssertionError("detectron2._C must stay absent")
    """
    run_script(tmp_path, REAL_EXTENSIONS | broken, script)


def test_code_imported_before_install_is_mended(tmp_path):
    script = """
        import torch
        from groundingdino.models.GroundingDINO import ms_deform_attn as dino
        from rtkernels.compat import install

        assert not hasattr(dino, "_C")
        install()
        install()
        assert dino._C.ms_deform_attn_backward and callable(dino.multi_scale_deformable_attn_pytorch)
        assert torch.ops.detectron2.roi_align_rotated_forward
    """
    run_script(tmp_path, GROUNDINGDINO_CALLER, script)


def test_spawned_workers_inherit_it(tmp_path):
    script = """
        import importlib.util, multiprocessing, sys

        def check(generations):
            assert importlib.util.find_spec("MultiScaleDeformableAttention").origin == "rtkernels.compat"
            if generations:
                worker = multiprocessing.get_context("spawn").Process(target=check, args=[generations - 1])
                worker.start()
                worker.join()
                sys.exit(worker.exitcode)

        if __name__ == "__main__":
            from rtkernels.compat import install

            install(force=True)
            check(2)
    """
    run_script(tmp_path, REAL_EXTENSIONS, script)


def test_mmcv_1_is_mended_for_todays_torch(tmp_path):
    # The two places as mmcv 1.7 reaches them. It cannot be installed beside mmcv-lite.
    files = {
        "mmcv/__init__.py": "",
        "mmcv/parallel/_functions.py": "from torch.nn.parallel._functions import _get_stream",
        "mmcv/parallel/distributed.py": """
            from torch.nn.parallel import DistributedDataParallel

            class MMDistributedDataParallel(DistributedDataParallel): ...
        """,
    }
    script = """
        from rtkernels.compat import install

        install()
        import torch
        from mmcv.parallel import _functions, distributed

        torch.cuda.Stream = lambda device: [device]
        assert _functions._get_stream(1) == [1] and _functions._get_stream(0) is _functions._get_stream(0)
        assert distributed.MMDistributedDataParallel._use_replicated_tensor_module is False
    """
    run_script(tmp_path, files, script)
