"""Markdown that is printed row by row as it is measured, and the chart of the ratios."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path

NUMBER_WIDTH = 7


def number(value: float | None, scale: float = 1) -> str:
    """Three significant digits, without an exponent. A dash stands for no measurement."""
    if value is None:
        return "-"
    value *= scale
    return f"{value:.{sum(value < limit for limit in (100, 10, 1))}f}"


class Report:
    """What has been printed, and how often uopc failed or was wrong."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.failures = 0
        self._widths: list[int] = []
        self._notes: list[str] = []

    def write(self, line: str = "") -> None:
        self.lines.append(line)
        print(line, flush=True)

    def heading(self, title: str, text: str) -> None:
        self.flush_notes()
        self.write(f"\n## {title}\n\n{text}")

    def table(self, labels: Sequence[str], *titles: str) -> None:
        """Start a table whose first column will hold these labels."""
        self.flush_notes()
        self._widths = [max(map(len, [titles[0], *labels]))]
        self._widths += [max(len(title), NUMBER_WIDTH) for title in titles[1:]]
        self.write()
        self.row(*titles)
        first, *rest = self._widths
        self.row("-" * first, *("-" * (width - 1) + ":" for width in rest))

    def row(self, label: str, *cells: str) -> None:
        padded = [label.ljust(self._widths[0]), *map(str.rjust, cells, self._widths[1:])]
        self.write(f"| {' | '.join(padded)} |")

    def problem(self, peer: str, workload: str, message: str) -> None:
        """Note, below the table, why a peer has no figure."""
        self.failures += peer.startswith("uopc")
        self.note(f"{peer} on {workload}: {message}")

    def note(self, text: str) -> None:
        if f"- {text}" not in self._notes:
            self._notes.append(f"- {text}")

    def flush_notes(self) -> None:
        if self._notes:
            self.write("\n".join(["", *self._notes]))
            self._notes.clear()


def ratio_text(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def draw_chart(path: Path, title: str, ratios: Mapping[str, float]) -> None:
    """A bar for each workload's ratio, in the format that the file's name implies."""
    matplotlib = importlib.import_module("matplotlib")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "uopc", "font.size": 9})
    size = (7.5, 1.3 + 0.3 * len(ratios))
    figure = importlib.import_module("matplotlib.figure").Figure(size, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), color="#2a7ab0", height=0.65)
    axes.bar_label(bars, fmt="{:.2f}×", padding=6)
    axes.axvline(1, color="grey", linewidth=0.8, linestyle="--", label="level with the best peer")
    axes.set(title=title, xlabel="best peer's time ÷ uopc's time")
    axes.set(xlim=(0, 1.12 * max(*ratios.values(), 1)), ylim=(len(ratios) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
