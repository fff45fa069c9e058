"""Rotated IoU and NMS as ONNX nodes."""
