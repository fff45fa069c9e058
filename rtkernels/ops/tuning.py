"""Every CUDA launch parameter, in one table, and the values that `rtkernels tune` tries for each.

No default has been tuned on a GPU: they follow from NVRTC's register counts. A default of False is a switch
to a candidate kernel, which stays off until a measurement on a card favours it.
"""

from __future__ import annotations

from rtkernels.runtime.route import Overrides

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
    # attention_patch_forward.cu. A patch is `turns` blocks' worth of queries, in a strip of `rows` rows.
    "attention_patch_forward": False,
    "attention_patch_threads": 512,
    "attention_patch_turns": 4,
    "attention_patch_rows": 16,
    # attention_scatter.cu. A patch has a query for every four threads.
    "attention_scatter": False,
    "attention_scatter_threads": 512,
    "attention_scatter_rows": 8,
    # roi_gather.cu. Boxes are split into slices until there are `least_warps` warps.
    "roi_gather": False,
    "roi_gather_threads": 128,
    "roi_gather_channels": 4,  # of one thread
    "roi_gather_bins": 4,  # whose loads are in flight together
    "roi_gather_least_warps": 4096,
    # roi_window_forward.cu, for NCHW maps.
    "roi_window_forward": False,
    "roi_window_kilobytes": 32,
    # Deformable convolution. A tile's columns should give the matrix product enough rows, and fit in L2.
    "deform_conv_forward_threads": 256,
    "deform_conv_backward_threads": 128,
    "deform_conv_lanes": 16,
    "deform_conv_tile_kib": 32768,
    # Rotated IoU and NMS. NMS settles a chunk of boxes at a time, with a mask of chunk² bits.
    "box_threads": 128,
    "nms_chunk": 4096,
}

_CHOICES = {"_threads": (64, 128, 256, 512, 1024), "_lanes": (2, 4, 8, 16, 32), "_unroll": (1, 2, 4)}


def is_switch(name: str) -> bool:
    return isinstance(LAUNCH[name], bool)


def choices(name: str) -> tuple[int, ...]:
    """The values worth trying. A plan must be right for each of them, or raise."""
    if is_switch(name):
        return False, True
    by_suffix = [values for suffix, values in _CHOICES.items() if name.endswith(suffix)]
    return by_suffix[0] if by_suffix else (max(1, LAUNCH[name] // 2), LAUNCH[name], LAUNCH[name] * 2)


def launch_table(variant: Overrides) -> dict[str, int]:
    for name, value in variant.tuning.items():
        if name not in LAUNCH:
            raise ValueError(f"unknown launch parameter {name!r}; expected one of {', '.join(LAUNCH)}")
        if name.endswith("_threads") and value not in range(32, 1025, 32):
            raise ValueError(f"{name} is {value!r}; expected a multiple of 32, up to 1024")
        if name.endswith("_lanes") and value not in (1, 2, 4, 8, 16, 32):
            raise ValueError(f"{name} is {value!r}; expected a power of two, up to 32")
        if is_switch(name):
            if value not in (False, True):
                raise ValueError(f"{name} is {value!r}; expected True or False")
        elif not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}; expected a positive integer")
    return {**LAUNCH, **variant.tuning}
