"""The custom nodes that we know, one family a file. Listing one here makes it run natively and convert."""

from rtkernels.onnx._nodes import attention, deform_conv, nms, roi_align
from rtkernels.onnx._nodes._spec import CustomNode

NODES: tuple[CustomNode, ...] = (
    attention.NODE,
    attention.TENSORRT_NODE,
    deform_conv.PLAIN_NODE,
    deform_conv.MODULATED_NODE,
    nms.NODE,
    roi_align.NODE,
)
