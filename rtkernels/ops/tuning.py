"""Every CUDA launch parameter, in one table. `scripts/gpu_sweep.py` times the candidates on a card.

No value here has been tuned on a GPU: they follow from NVRTC's register counts.
"""

from __future__ import annotations

from rtkernels.runtime.route import Variant

LAUNCH = {
    # Threads per block, a multiple of 32.
    "attention_forward_threads": 256,
    "attention_backward_threads": 128,
    "roi_forward_threads": 256,
    "roi_backward_threads": 256,
    "sample_threads": 128,
    # Most threads that share one head's channels, or one bin's. A power of two up to 32.
    "attention_forward_lanes": 32,
    "attention_backward_lanes": 32,
    "sample_lanes": 32,
    "roi_lanes": 16,
    "roi_planar_lanes": 4,  # NCHW output: 8 neighbouring bins in a warp fill a 32-byte sector
    # Samples whose loads are in flight together.
    "attention_forward_unroll": 2,
    "attention_backward_unroll": 2,
    # Boxes are split by channel until there are this many blocks.
    "roi_least_blocks": 2048,
    # Deformable convolution. A tile's columns should give the matrix product enough rows, and fit in L2.
    "deform_conv_forward_threads": 256,
    "deform_conv_backward_threads": 128,
    "deform_conv_lanes": 16,
    "deform_conv_tile_kib": 32768,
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
