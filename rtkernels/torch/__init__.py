"""The torch adapter. Importing it registers the `rtkernels::*` operators; its contents are private."""

from rtkernels.torch import attention, boxes, roi_align  # noqa: F401

__all__: list[str] = []
