"""DOTA_devkit's `polyiou` under `rtkernels run`."""

from commands import RTKERNELS, execute, write

WRAPPER = """
    import _polyiou
    def iou_poly(p, q): return _polyiou.iou_poly(p, q)
"""


def test_it_stands_in_only_for_a_wrapper_that_is_not_built(tmp_path):
    script = """
        import sys
        import numpy as np, pytest, polyiou
        from unbuilt import polyiou as unbuilt
        from own import polyiou as own
        from DOTA_devkit import polyiou as never_generated

        dart, triangle = np.array([0, 0, 2, 1, 4, 0, 2, 2], np.float32), [2, 2, 2, 2, 4, 0, 0, 0, 0.9]
        for module in (polyiou, unbuilt, never_generated):
            assert module.iou_poly(module.VectorDouble(dart), module.VectorDouble(triangle)) == 0.5
        assert polyiou.iou_poly([0] * 8, [0] * 8) == 0
        with pytest.raises(ValueError, match="expected 8"):
            polyiou.iou_poly(dart[:6], triangle)
        assert own.iou_poly == "theirs" and "torch" not in sys.modules
        with pytest.raises(ImportError):
            from empty import polyiou
        sys.path.append("built")
        from built import polyiou as built
        assert built.iou_poly(0, 0) == "compiled"
    """
    files = {
        "script.py": script,
        "unbuilt/polyiou.py": WRAPPER,
        "built/polyiou.py": WRAPPER,
        "built/_polyiou.py": "def iou_poly(p, q): return 'compiled'",
        "own/polyiou.py": "iou_poly = 'theirs'",
        "DOTA_devkit/__init__.py": "",
        "empty/__init__.py": "",
    }
    write(tmp_path, files)
    execute(RTKERNELS, "run", "script.py", cwd=tmp_path)
