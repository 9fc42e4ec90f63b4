"""Draws the MXFP4 results that `matmul.py --json` wrote.

python benchmarks/plot.py results.json docs/mxfp4.png
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from cases import LAYERS, ROWS, SUITES
from kernels import HUMMING, OURS, OURS_REPACKED
from matplotlib import pyplot
from tables import Results, load, speed


def draw(axes, results: Results, contender: str, title: str) -> None:
    speeds = {(c.n, c.k, c.m): speed(results, c, contender, HUMMING) for c in SUITES["mxfp4"]}
    labels = list(map(str, ROWS))
    for n, k in LAYERS:
        axes.plot(labels, [speeds[n, k, m] for m in ROWS], ".-", alpha=0.6, label=f"{n} x {k}")
    means = [geometric_mean(speeds[n, k, m] for n, k in LAYERS) for m in ROWS]
    axes.plot(labels, means, "ko-", linewidth=2.5, label="geometric mean")
    axes.axhline(1, color="gray", linestyle="--")
    axes.set(xlabel="M", title=title)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = load(options.results)
    figure, (left, right) = pyplot.subplots(
        ncols=2, sharey=True, figsize=(11, 4.5), layout="constrained"
    )
    draw(left, results, OURS, "MXFP4 x bfloat16, checkpoint bytes")
    draw(right, results, OURS_REPACKED, "repacked")
    left.set(ylabel="speed against Humming")
    left.legend(title="N x K", ncols=2, fontsize="small")
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
