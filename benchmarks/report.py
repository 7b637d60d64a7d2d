"""A run's results as Markdown tables and as the README's chart."""

import math
from pathlib import Path
from typing import Any

from .case import COMPILED, EAGER, LIGER, OURS

#: title, microseconds in its unit, the floor's name
SUITES = {
    "ops": ("Forward + backward, device time in µs", 1, "floor"),
    "token": ("One token, wall time in µs", 1, ""),
    "kernelize": ("Through `kernelize` in fp32, wall time in µs", 1, ""),
    "loss": (
        "Fused linear cross entropy, tokens x hidden x vocabulary: ms (MB beyond the gradients)",
        1e3,
        "3 matmuls",
    ),
    "accuracy": ("The fused loss's weight gradient in bf16, relative error against fp64", 1, ""),
    "decode": ("Greedy decoding, ms a token", 1e3, ""),
}
OTHERS, LONGEST_BAR = "fastest of the other peers", 4
COLOURS = {OURS: "#d9480f", COMPILED: "#1c7ed6", LIGER: "#868e96", OTHERS: "#ced4da"}


def _figure(value: float | None, unit: float) -> str:
    return "" if value is None else f"{value / unit:.{1 if value < 100 * unit else 0}f}"


def _cell(result: dict[str, Any], name: str, unit: float) -> str:
    if result["errors"]:
        return f"{result['errors'][name]:.4f}"
    time, peak = result["us"].get(name), result["peak_bytes"].get(name)
    text = _figure(time, unit)
    if time == min(result["us"].values()) and len(result["us"]) > 1:
        text = f"**{text}**"
    return text if peak is None else f"{text} ({peak / 1e6:.0f})"


def tables(run: dict[str, Any]) -> str:
    """The fastest of each row is bold."""
    machine = ", ".join(value if key == "device" else f"{key} {value}" for key, value in run["machine"].items())
    lines = [machine + (". Toy sizes: these figures mean nothing." if run["small"] else ".")]
    for suite, (title, unit, floor) in SUITES.items():
        results = [result for result in run["results"] if result["suite"] == suite]
        if results:
            names = list(dict.fromkeys(name for result in results for name in result["us"] or result["errors"]))
            heads = names + [floor] * bool(floor)
            lines += ["", f"### {title}", "", f"| | {' | '.join(heads)} |", "|---|" + "--:|" * len(heads)]
            for result in results:
                cells = [_cell(result, name, unit) for name in names] + [_figure(result["floor_us"], unit)] * bool(
                    floor
                )
                lines.append(f"| {result['name']} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _bars(times: dict[str, float]) -> dict[str, float]:
    """Liger at its best setting, and whichever other peer is fastest."""
    bars: dict[str, float] = {}
    for name, time in times.items():
        bar = LIGER if name.startswith(LIGER) else name if name in COLOURS else OTHERS
        bars[bar] = min(time / times[OURS], bars.get(bar, math.inf))
    return bars


def chart(run: dict[str, Any], path: Path) -> None:
    """Each peer's time over ours, for the cases of forward + backward."""
    import matplotlib
    from matplotlib.figure import Figure

    results = [r for r in run["results"] if r["suite"] in ("ops", "loss") and EAGER in r["us"]]
    if not results:
        raise SystemExit("--chart needs results of the ops or loss suite")
    cases = [_bars(result["us"]) for result in results]
    names = [name for name in COLOURS if any(name in case for case in cases)]
    figure = Figure(figsize=(8.5, 1.4 + 0.44 * len(cases)), layout="constrained")
    axes, height = figure.subplots(), 0.84 / len(names)
    for place, name in enumerate(names):
        rows = [(row, case[name]) for row, case in enumerate(cases) if name in case]
        at = [row + (place - (len(names) - 1) / 2) * height for row, _ in rows]
        bars = axes.barh(at, [min(ratio, LONGEST_BAR) for _, ratio in rows], height, label=name, color=COLOURS[name])
        if name != OURS:
            axes.bar_label(bars, [f"{ratio:.2f}" for _, ratio in rows], padding=2, fontsize=6.5)
    axes.set_yticks(range(len(cases)), [("Fused loss " if r["suite"] == "loss" else "") + r["name"] for r in results])
    axes.set(xlim=(0, 1.08 * LONGEST_BAR), ylim=(len(cases) - 0.5, -0.5))
    axes.set_xlabel(f"time over that of liger_kernels; shorter is faster; bars end at {LONGEST_BAR}")
    axes.set_title(f"Forward + backward in bf16, {run['machine']['device']}", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "liger_kernels", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
