"""The custom nodes that we know, one a file. Listing one here makes it run natively and convert."""

from rtkernels.onnx._nodes import attention, nms, roi_align
from rtkernels.onnx._nodes._spec import CustomNode

NODES: tuple[CustomNode, ...] = (attention.NODE, nms.NODE, roi_align.NODE)
