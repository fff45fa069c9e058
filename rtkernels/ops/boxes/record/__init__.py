"""The records of rotated IoU and NMS."""
