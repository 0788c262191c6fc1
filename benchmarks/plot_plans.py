"""Plots speed against fidelity, a panel for each case that plans.py has timed.

python benchmarks/plot_plans.py DIR [--output docs/images/speed-fidelity.png]
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

TITLES = {
    "scenes": "Images: scenes-flux (FLUX architecture)",
    "clips": "Video: clips (Wan architecture)",
    "cifar-ddim": "CIFAR-10 UNet, DDIM",
    "cifar": "CIFAR-10 UNet, DDPM",
}
STYLES = {
    "tuned plan": dict(color="#c2410c", marker="o"),
    "no fitting": dict(color="#2563eb", marker="^"),
    "block cache": dict(color="#15803d", marker="s", linestyle="none", fillstyle="none", markersize=9),
    "cache-dit": dict(color="black", marker="x", linestyle="none"),
    "fewer steps": dict(color="#6b7280", marker="v"),
}
PEERS = "cache-dit", "fewer steps"


def draw(axes, title, results):
    for family, style in STYLES.items():
        if rows := sorted((row for row in results["rows"] if row["family"] == family), key=lambda row: row["speed"]):
            speeds, means = ([row[key] for row in rows] for key in ("speed", "mean"))
            spans = [[abs(row["interval"][side] - row["mean"]) for row in rows] for side in (0, 1)]
            label = family if family in PEERS else f"Impasto: {family}"
            axes.errorbar(speeds, means, spans, elinewidth=0.7, label=label, **style)
    axes.set(title=f"{title}\n{results['samples']} unseen samples", xlabel="Speed against stock diffusers (times)")
    axes.set_xlim(left=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plans", type=Path, metavar="DIR", help="as given to plans.py --plans")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/images/speed-fidelity.png")
    args = parser.parse_args()
    files = {title: args.plans / case / "results.json" for case, title in TITLES.items()}
    cases = {title: json.loads(file.read_text()) for title, file in files.items() if file.exists()}
    if not cases:
        parser.error(f"{args.plans} holds no results; run plans.py with --plans {args.plans}")
    if untimed := [str(files[title]) for title, results in cases.items() if not results["timed"]]:
        parser.error(f"{', '.join(untimed)}: no speeds; run plans.py again with --timed above 0")
    figure = Figure(figsize=(max(4.4 * len(cases), 7), 4.6), layout="constrained")
    panels = figure.subplots(1, len(cases), squeeze=False)[0]
    lines = {}
    for axes, (title, results) in zip(panels, cases.items(), strict=True):
        draw(axes, title, results)
        lines |= {label: line for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    panels[0].set_ylabel("Mean PSNR and 95% interval (dB)")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(args.output, dpi=120)


if __name__ == "__main__":
    main()
