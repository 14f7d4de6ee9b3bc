"""The picture of the comparison."""

from pathlib import Path

from matplotlib.figure import Figure

from scripts.bench.compare import Comparison

PEERS = {"trl": "TRL with packing", "reference": "reference processor"}


def plot(results: list[Comparison], file: Path) -> None:
    figure = Figure(figsize=(8, 0.75 * len(results) + 0.7), layout="constrained")
    for axes, result in zip(figure.subplots(len(results), squeeze=False)[:, 0], results, strict=True):
        case = result.case
        ours, peer = case.rows / result.ours.cpu, case.peer_rows / result.peer.cpu
        bars = axes.barh([1, 0], [ours, peer], color=["#2563eb", "#9ca3af"])
        labels = [f"vlmprep: {ours:,.0f} ({result.ratio:.1f}×)", f"{PEERS[case.peer]}: {peer:,.0f}"]
        axes.bar_label(bars, labels, padding=5)
        axes.set(xlim=(0, 1.45 * ours), xticks=[], frame_on=False)
        axes.set_yticks([0.5], [case.title])
        axes.tick_params(length=0)
    figure.suptitle("Rows per CPU second, start-up included (each pair has its own scale)", fontsize=11)
    figure.savefig(file, dpi=120)
