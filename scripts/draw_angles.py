"""Draws docs/images/angles.png, with real crops, so that the picture cannot disagree with the operator."""

from __future__ import annotations

import math
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Arc, Polygon

import rtkernels
from rtkernels._photo import load

X, Y, WIDTH, HEIGHT, DEGREES = 290, 170, 300, 180, 30
BLUE, YELLOW = "#00c2ff", "#ffd400"

photo = load()
figure, axes = plt.subplots(2, 2, figsize=(9, 4.9), height_ratios=(3, 1.1), layout="constrained")
for (above, below), clockwise in zip(axes.T, (False, True), strict=True):
    angle = math.radians(-DEGREES if clockwise else DEGREES)
    u, v = np.array([math.cos(angle), -math.sin(angle)]), np.array([math.sin(angle), math.cos(angle)])
    centre, half_u, half_v = np.array([X, Y]), u * WIDTH / 2, v * HEIGHT / 2
    corners = np.array([centre + a * half_u + b * half_v for a, b in ((-1, -1), (1, -1), (1, 1), (-1, 1))])
    above.imshow(photo.transpose(1, 2, 0) * 0.7, extent=(0, 600, 400, 0))
    above.add_patch(Polygon(corners, fill=False, color=BLUE, linewidth=1.5))
    above.plot(*corners[:2].T, color=BLUE, linewidth=4)
    above.plot([X, X + 150], [Y, Y], "--", color="white")
    turn = sorted((0, -math.degrees(angle)))
    above.add_patch(Arc((X, Y), 190, 190, theta1=turn[0], theta2=turn[1], color="white"))
    above.text(X + 102, Y + (38 if clockwise else -20), f"+{DEGREES}°", color="white")
    for name, half in (("w", half_u), ("h", half_v)):
        above.annotate(
            "", centre + half, centre, arrowprops={"color": YELLOW, "arrowstyle": "->", "linewidth": 2}
        )
        above.text(*(centre + half * 1.16), name, color=YELLOW, fontsize=13, ha="center", va="center")
    default = "IoU and NMS" if clockwise else "RoIAlign"
    above.set(title=f"clockwise={clockwise} (default of {default})", xlabel="x", ylabel="y")
    rois = np.array([[0, X, Y, WIDTH, HEIGHT, math.radians(DEGREES)]], np.float32)
    crop = rtkernels.roi_align_rotated(photo[None], rois, (90, 150), clockwise=clockwise)[0]
    below.imshow(crop.transpose(1, 2, 0).clip(0, 1))
    below.axhline(0, color=BLUE, linewidth=6)
    below.set(xticks=[], yticks=[], ylabel="crop")
figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "angles.png", dpi=90)
