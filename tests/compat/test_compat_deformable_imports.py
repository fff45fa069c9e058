"""Projects that ask for a deformable extension load under `install`. Made up, with the real traps."""

import sys

from commands import execute, write

PROJECTS = {
    "ops_dcnv3/functions/dcnv3_func.py": """
        import DCNv3, pkg_resources
        version = float(pkg_resources.get_distribution("DCNv3").version)
    """,
    "DCNv4/__init__.py": "from .functions import flash_deform_attn_func",
    "DCNv4/functions/flash_deform_attn_func.py": """
        import torch
        from DCNv4 import ext
        gpu = torch.cuda.get_device_properties(0)
        assert (gpu.major, gpu.minor) in [(7, 5), (8, 0), (9, 0)]
    """,
    "plugin/ops/__init__.py": "from . import deformable_aggregation_ext",
    "detectron2/__init__.py": "",
    "detectron2/layers/deform_conv.py": """
        deform_conv = modulated_deform_conv = layer = "own"
        try:
            from detectron2 import _C
        except ImportError:
            layer = "dummy"
    """,
    "shang/dcn_v2.py": "import _ext as backend\nforward = backend.dcn_v2_forward",
    "centernet/dcn_v2.py": "from .dcn_v2_func import DCNv2Function",
    "recommender/dcn_v2.py": "import sys\nassert '_ext' not in sys.modules\nDCN = 'own'",
}
IMPORTS = """
        from rtkernels.compat import install

        install(force=FORCE)
        import importlib.util, sys, torch

        query = torch.cuda.get_device_properties
        import recommender.dcn_v2, shang.dcn_v2, centernet.dcn_v2, dcn_v2, DCNv4, plugin.ops
        from detectron2.layers import deform_conv

        assert recommender.dcn_v2.DCN == "own" and centernet.dcn_v2.DCN is dcn_v2.DCN
        assert torch.cuda.get_device_properties is query and deform_conv.layer == "own"
"""
BUILT = {
    "_ext.py": "dcn_v2_forward = 'own'",
    "DCNv3.py": "",
    "pkg_resources.py": "import types\nget_distribution = lambda _: types.SimpleNamespace(version='1.0')",
    "plugin/ops/deformable_aggregation_ext.py": "deformable_aggregation_forward = 'own'",
    "detectron2/_C.py": "",
}


def run_script(folder, files, script, force=False):
    write(folder, PROJECTS | files | {"script.py": IMPORTS.replace("FORCE", str(force)) + script})
    execute(sys.executable, "script.py", cwd=folder)


def test_unbuilt_projects_load_and_no_loan_outlasts_them(tmp_path):
    script = """
        from ops_dcnv3.functions import dcnv3_func
        import detectron2

        assert dcnv3_func.version > 1 and dcnv3_func.DCNv3.dcnv3_forward and DCNv4.ext.dcnv4_backward
        assert plugin.ops.deformable_aggregation_ext.deformable_aggregation_backward
        assert callable(shang.dcn_v2.forward) and callable(deform_conv.modulated_deform_conv)
        assert deform_conv._C.deform_conv_backward_filter and not hasattr(detectron2, "_C")
        assert not {"pkg_resources", "_ext", "detectron2._C"} & set(sys.modules)
        assert importlib.util.find_spec("_ext") is importlib.util.find_spec("detectron2._C") is None
    """
    run_script(tmp_path, {}, script)


def test_another_projects_ext_is_not_hidden(tmp_path):
    script = """
        import _ext

        assert _ext.nms == "own" and callable(shang.dcn_v2.forward)
    """
    run_script(tmp_path, {"_ext.py": "nms = 'own'"}, script)


FOUND = """
        from ops_dcnv3.functions import dcnv3_func

        aggregate = plugin.ops.deformable_aggregation_ext.deformable_aggregation_forward
        found = [shang.dcn_v2.forward, deform_conv.deform_conv, aggregate]
"""


def test_built_extensions_are_left_alone(tmp_path):
    run_script(tmp_path, BUILT, f"{FOUND}        assert found == ['own'] * 3 and dcnv3_func.version == 1")


def test_force_replaces_them(tmp_path):
    run_script(
        tmp_path, BUILT, f"{FOUND}        assert all(map(callable, found)) and dcnv3_func.version > 1", True
    )
