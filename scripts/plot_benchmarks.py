"""Draws docs/images/speed.png from the JSON of `rtkernels bench attention roi`, given as the argument."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PASSES = {"forward": "#1f77b4", "forward+backward": "#ff9f43"}
PEERS = {"torch-ms-deform-attn": "Deformable attention", "mmcv": "Rotated RoIAlign"}

report = json.loads(Path(sys.argv[1]).read_text())
figure, panels = plt.subplots(1, len(PEERS), figsize=(10, 3.2), layout="constrained")
for axes, (peer, operator) in zip(panels, PEERS.items(), strict=True):
    ratios = {
        tuple(row["row"].rsplit(" ", 1)): timing["ratio"]
        for row in report["rows"]
        for timing in row["timings"]
        if timing["name"] == peer and timing["ratio"]
    }
    workloads = list(dict.fromkeys(workload for workload, _ in ratios))
    for shift, (name, colour) in zip((-0.2, 0.2), PASSES.items(), strict=True):
        places = [index + shift for index in range(len(workloads))]
        bars = axes.barh(
            places, [ratios[workload, name] for workload in workloads], 0.4, color=colour, label=name
        )
        axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(title=operator, xlabel=f"times faster than {peer}")
    axes.spines[["top", "right"]].set_visible(False)
machine = report["machine"]
title = f"{machine['device']}, {machine['threads']} threads, float32"
figure.legend(
    *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, title=title
)
figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "speed.png", dpi=100)
