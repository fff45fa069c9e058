"""Every CUDA launch parameter, in one table. `scripts/gpu_sweep.py` times the candidates on a card.

No value here has been measured on a GPU: they follow from NVRTC's register counts.
"""

from __future__ import annotations

from rtkernels.runtime.route import Variant

LAUNCH = {
    "attention_decoder_threads": 128,
    "attention_decoder_resident": 512,
    "attention_forward_threads": 1024,
    "attention_backward_threads": 640,
    "attention_scatter_threads": 512,
    "attention_forward_resident": 1024,
    "attention_backward_resident": 640,
    "attention_scatter_resident": 1024,
    "attention_forward_strip_rows": 16,
    "attention_backward_strip_rows": 10,
    "attention_scatter_strip_rows": 8,
    "attention_forward_unroll": 1,
    "attention_backward_unroll": 1,
    "attention_scatter_unroll": 1,
    "attention_forward_waves": 1,
    "attention_backward_waves": 1,
    "attention_scatter_waves": 1,
    "attention_forward_lanes": 32,
    "attention_backward_lanes": 32,
    "roi_forward_threads": 256,
    "roi_forward_resident": 512,
    "roi_backward_threads": 128,
    "roi_backward_resident": 384,
    "roi_backward_bins": 4,
    "roi_backward_channels": 4,
    "roi_lanes": 16,
    "roi_planar_lanes": 4,  # NCHW output: 8 neighbouring bins in a warp fill a 32-byte sector
    # Boxes are split by channel until there are this many blocks.
    "roi_least_blocks": 2048,
    "roi_least_warps": 4096,
    # Rotated IoU and NMS. NMS settles a chunk of boxes at a time, with a mask of chunk² bits.
    "box_threads": 128,
    "nms_chunk": 4096,
}


def launch_table(variant: Variant) -> dict[str, int]:
    for name, value in variant.tuning.items():
        if name not in LAUNCH:
            raise ValueError(f"unknown launch parameter {name!r}; expected one of {', '.join(LAUNCH)}")
        if name.endswith("_threads") and value not in range(32, 1025, 32):
            raise ValueError(f"{name} is {value!r}; expected a multiple of 32, up to 1024")
        if name.endswith("_lanes") and value not in (1, 2, 4, 8, 16, 32):
            raise ValueError(f"{name} is {value!r}; expected a power of two, up to 32")
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}; expected a positive integer")
    return {**LAUNCH, **variant.tuning}
