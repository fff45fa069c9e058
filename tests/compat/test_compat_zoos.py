"""A few families from scripts/sweep_zoos.py, chosen so that whole models meet each operator."""

import json
import sys

from commands import ROOT, execute

# Attention, rotated RoIAlign and focal loss are met in installed/check_mmdet.py and check_mmrotate.py.
MEETS = {
    "mmrotate/cfa": "convex_iou convex_giou min_area_polygons DeformConv2d",
    "mmrotate/gliding_vertex": "nms_quadri",
    "mmrotate/oriented_reppoints": "chamfer_distance_forward",
    "mmrotate/r3det": "rotated_feature_align_backward",
    "mmrotate/redet": "riroi_align_rotated_backward",
    "mmrotate/s2anet": "active_rotated_filter_backward",
    "mmrotate/sasm_reppoints": "convex_giou",  # And points_in_polygons, which skips the extension.
    "mmdet/carafe": "carafe_backward",
    "mmdet/dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py": "deform_roi_pool_backward",
    "mmdet/dyhead": "ModulatedDeformConv2d",
    "mmdet/faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco.py": "soft_nms",
    "mmdet/guided_anchoring": "MaskedConv2d",
    "mmdet/pisa": "nms_match",
    "mmdet/strong_baselines": "sync_bn_backward_data",
}


def test_families_run_and_meet_their_operators(tmp_path):
    execute(sys.executable, ROOT / "scripts" / "sweep_zoos.py", "--into", tmp_path, *MEETS)
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    unmet = {each["name"]: set(MEETS[each["name"]].split()) - set(each["operators"]) for each in results}
    assert unmet == {name: set() for name in MEETS}
