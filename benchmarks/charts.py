"""A run's results as charts."""

import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .case import COMPILED, EAGER, LIGER, OFFLOADING, OURS, REPLAYED, UNSLOTH

OTHERS, LONGEST_BAR = "fastest of the other peers", 4
COLOURS = {
    REPLAYED: "#ffa94d",  # first, so that a case without it has no gap among its bars
    OURS: "#d9480f",
    COMPILED: "#1c7ed6",
    UNSLOTH: "#2f9e44",
    LIGER: "#868e96",
    OTHERS: "#ced4da",
    EAGER: "#ced4da",
}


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


def _times_and_peaks(figure: Any, results: list[Any], titles: list[str], inches_a_case: float) -> None:
    figure.set_size_inches(8.5, 1.3 + inches_a_case * len(results))
    times, peaks = figure.subplots(1, 2, sharey=True)
    _bars(times, [{name: us / 1e3 for name, us in r["us"].items()} for r in results], "{:.0f}")
    _bars(peaks, [{name: (peak or 0) / 1e9 for name, peak in r["peak_bytes"].items()} for r in results], "{:.1f}")
    times.set_yticks(range(len(results)), titles)
    times.set_xlabel("ms a step")
    replayed = any(REPLAYED in result["us"] for result in results)
    peaks.set_xlabel("peak GB (reserved under replay)" if replayed else "peak GB")


def _steps(figure: Any, results: list[Any]) -> str:
    _times_and_peaks(figure, results, [result["name"] for result in results], inches_a_case=0.75)
    return "A training step in bf16, 4 x 2048 tokens"


def _with_the_faster_unsloth(result: dict[str, Any]) -> dict[str, Any]:
    times, peaks = result["us"], result["peak_bytes"]
    if times.get(OFFLOADING, math.inf) >= times.get(UNSLOTH, math.inf):
        return result
    return result | {"us": times | {UNSLOTH: times[OFFLOADING]}, "peak_bytes": peaks | {UNSLOTH: peaks[OFFLOADING]}}


def _finetunes(figure: Any, results: list[Any]) -> str:
    titles = [textwrap.fill(result["name"], 26, break_on_hyphens=False) for result in results]
    _times_and_peaks(figure, [_with_the_faster_unsloth(result) for result in results], titles, inches_a_case=0.9)
    return "A step of a fine-tune in bf16"


class Chart(NamedTuple):
    name: str
    plot: Callable[[Any, list[Any]], str]  # draws results on a figure, and returns the title
    suites: tuple[str, ...]


CHARTS = (
    Chart("ops", _ops, ("ops", "loss")),
    Chart("steps", _steps, ("step",)),
    Chart("finetunes", _finetunes, ("finetune",)),
)


def draw(run: dict[str, Any], folder: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    for name, plot, suites in CHARTS:
        results = [r for r in run["results"] if r["suite"] in suites and len(r["us"]) > 1]
        if not results:
            print(f"No {name}.svg: it needs results of the {' or '.join(suites)} suite.")
            continue
        figure = Figure(layout="constrained")
        figure.suptitle(f"{plot(figure, results)}, {run['machine']['device']}", fontsize=11)
        bars, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(bars, labels, loc="outside lower center", ncols=5 if len(labels) <= 5 else 3, frameon=False)
        with matplotlib.rc_context({"svg.hashsalt": "liger_kernels", "svg.fonttype": "none"}):
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None})
