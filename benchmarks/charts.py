"""A run's results as charts."""

import math
from pathlib import Path
from typing import Any

from .case import COMPILED, EAGER, LIGER, OURS

OTHERS, LONGEST_BAR = "fastest of the other peers", 4
COLOURS = {OURS: "#d9480f", COMPILED: "#1c7ed6", LIGER: "#868e96", OTHERS: "#ced4da", EAGER: "#ced4da"}


def _bars(axes: Any, cases: list[dict[str, float]], label: str, longest: float = math.inf) -> None:
    """A group of bars for each case."""
    names = [name for name in COLOURS if any(name in case for case in cases)]
    for place, name in enumerate(names):
        rows = {row: case[name] for row, case in enumerate(cases) if name in case}
        at, height = [row + 0.84 * ((place + 0.5) / len(names) - 0.5) for row in rows], 0.84 / len(names)
        bars = axes.barh(at, [min(x, longest) for x in rows.values()], height, label=name, color=COLOURS[name])
        axes.bar_label(bars, [label.format(x) for x in rows.values()], padding=2, fontsize=7)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)


def _over_ours(times: dict[str, float]) -> dict[str, float]:
    """Liger at its best setting, and whichever other peer is fastest."""
    bars: dict[str, float] = {}
    for name, time in times.items():
        bar = LIGER if name.startswith(LIGER) else name if name in (OURS, COMPILED) else OTHERS
        bars[bar] = min(time / times[OURS], bars.get(bar, math.inf))
    return bars


def _ops(figure: Any, results: list[Any]) -> str:
    figure.set_size_inches(8.5, 1.4 + 0.5 * len(results))
    axes = figure.subplots()
    _bars(axes, [_over_ours(result["us"]) for result in results], "{:.2f}", LONGEST_BAR)
    axes.set_yticks(range(len(results)), [("Fused loss " if r["suite"] == "loss" else "") + r["name"] for r in results])
    axes.set_xlabel(f"time over that of liger_kernels; shorter is faster; bars end at {LONGEST_BAR}")
    return "Forward + backward in bf16"


def _steps(figure: Any, results: list[Any]) -> str:
    figure.set_size_inches(8.5, 1.3 + 0.65 * len(results))
    times, peaks = figure.subplots(1, 2, sharey=True)
    _bars(times, [{name: us / 1e3 for name, us in r["us"].items()} for r in results], "{:.0f}")
    _bars(peaks, [{name: (peak or 0) / 1e9 for name, peak in r["peak_bytes"].items()} for r in results], "{:.1f}")
    times.set_yticks(range(len(results)), [result["name"] for result in results])
    times.set_xlabel("ms a step")
    peaks.set_xlabel("peak GB")
    return "A training step in bf16, 4 x 2048 tokens"


def draw(run: dict[str, Any], folder: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    for name, plot, suites in (("ops", _ops, ("ops", "loss")), ("steps", _steps, ("step",))):
        results = [r for r in run["results"] if r["suite"] in suites and EAGER in r["us"]]
        if not results:
            print(f"No {name}.svg: it needs results of the {' or '.join(suites)} suite.")
            continue
        figure = Figure(layout="constrained")
        figure.suptitle(f"{plot(figure, results)}, {run['machine']['device']}", fontsize=11)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        with matplotlib.rc_context({"svg.hashsalt": "liger_kernels", "svg.fonttype": "none"}):
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None})
