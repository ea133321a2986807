"""Draw the README's chart from the first table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"(?m)^\| (\S+) \| (\w+) \| ([^|,]+)[^|]* \|[^|]+\|[^|]+\| ([\d.]+)×")

rows = ROW.findall((DOCS / "performance.md").read_text())
models = list(dict.fromkeys(row[0] for row in rows))
plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "finback"}
figure, axes = plt.subplots(1, len(models), figsize=(12, 4), sharex=True, sharey=True)
for model, axis in zip(models, axes, strict=True):
    speeds = {f"{name}: {what}": float(speed) for m, name, what, speed in rows if m == model}
    axis.bar_label(axis.barh(list(speeds), speeds.values(), color="#2a6f97"), fmt=" %.2f×")
    axis.axvline(1, color="black", linewidth=1, linestyle=":")
    axis.set(title=model, xlabel="speed, with SGLang 0.5.11 as 1", xlim=(0, 2.5))
    axis.spines[["top", "right"]].set_visible(False)
axes[0].invert_yaxis()
figure.tight_layout()
figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
