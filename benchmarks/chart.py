"""Draws the figures of `speed.py --json` as an SVG. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, nargs="+")
    parser.add_argument("out", type=Path)
    flags = parser.parse_args()
    rates: dict[str, dict[str, list[float]]] = {}
    for path in flags.figures:
        rates |= json.loads(path.read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(
        1, len(rates), sharey=True, squeeze=False, figsize=(1.6 + 1.7 * len(rates), 2.4), layout="constrained"
    )
    for panel, (workload, engines) in zip(axes[0], rates.items(), strict=True):
        colours = ["#1f6feb" if name == "trueroll" else "#b1b8c0" for name in engines]
        bars = panel.barh(list(engines), [max(values) for values in engines.values()], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=2)
        panel.set(title=workload, xticks=[], xmargin=0.3, yinverted=True)
        panel.tick_params(left=False)
        panel.spines[:].set_visible(False)
    figure.supxlabel("tokens a second", fontsize=9)
    figure.savefig(flags.out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
