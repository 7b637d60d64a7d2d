"""A run's results as Markdown tables."""

from typing import Any, NamedTuple

from .case import OFFLOADING, REPLAYED, UNSLOTH


class Suite(NamedTuple):
    title: str
    us: float = 1  # in its unit of time
    floor: str = ""
    memory: str = ""  # the format of a peak
    value: str = "{:.0f}"


SUITES = {
    "step": Suite("A training step on 4 x 2048 tokens: ms (peak GB)", 1e3, "floor", " ({gb:.1f})"),
    "finetune": Suite("A step of a fine-tune: ms (peak GB)", 1e3, "floor", " ({gb:.1f})"),
    "routes": Suite("The same step by each way in: ms (peak GB)", 1e3, "", " ({gb:.2f})"),
    "trl": Suite("An update of Llama-3.2-1B with TRL's defaults: ms (peak GB)", 1e3, "", " ({gb:.2f})"),
    "longest": Suite("The longest sequence whose step fits the card, in tokens"),
    "lengths": Suite("Triton compilations after the third step, when every step has another length"),
    "decode": Suite("Greedy decoding, ms a token", 1e3),
    "ops": Suite("Forward + backward, device time in µs", 1, "floor"),
    "token": Suite("One token, wall time in µs"),
    "kernelize": Suite("Through `kernelize` in fp32, wall time in µs"),
    "loss": Suite(
        "Fused linear cross entropy, tokens x hidden x vocabulary: ms (MB beyond the gradients)",
        1e3,
        "3 matmuls",
        " ({mb:.0f})",
    ),
    "shard": Suite(
        "One rank's share of a head over 8 ranks, without the links: ms (MB beyond the gradients)",
        1e3,
        "3 matmuls",
        " ({mb:.0f})",
    ),
    "traffic": Suite("Bytes that a rank sends for each token, in rings, for a width of 4096 in bf16"),
    "mlp": Suite("An MLP, forward + backward: ms (peak MB)", 1e3, "", " ({mb:.0f})"),
    "streams": Suite("Residual streams, forward + backward: wall time in µs (peak MB)", 1, "floor", " ({mb:.0f})"),
    "post": Suite("Post-training losses: ms (MB beyond the gradients)", 1e3, "floor", " ({mb:.0f})"),
    "accuracy": Suite("The fused loss's weight gradient in bf16, relative error against fp64", value="{:.4f}"),
}
#: What a reader has to know about a column. It goes under each table that has one.
NOTES = {
    REPLAYED: "Under replay the peak is reserved memory, which counts the graphs' pool. Elsewhere it is allocated.",
    UNSLOTH: "Unsloth gets the tokens of a padded batch without the padding, packed into one row.",
    OFFLOADING: 'It offloads with `use_gradient_checkpointing="unsloth"`. Its other column has `True` in that row.',
}


def _figure(value: float | None, unit: float) -> str:
    return "" if value is None else f"{value / unit:.{1 if value < 100 * unit else 0}f}"


def _cell(result: dict[str, Any], name: str, suite: Suite) -> str:
    if result["values"]:
        return suite.value.format(result["values"][name]) if name in result["values"] else ""
    time, peak = result["us"].get(name), result["peak_bytes"].get(name)
    text = _figure(time, suite.us)
    if time == min(result["us"].values()) and len(result["us"]) > 1:
        text = f"**{text}**"
    return text if peak is None else text + suite.memory.format(mb=peak / 1e6, gb=peak / 1e9)


def tables(run: dict[str, Any]) -> str:
    """The fastest of each row is bold."""
    machine = ", ".join(value if key == "device" else f"{key} {value}" for key, value in run["machine"].items())
    lines = [machine + (". Toy sizes: these figures mean nothing." if run["small"] else ".")]
    for key, suite in SUITES.items():
        results = [result for result in run["results"] if result["suite"] == key]
        if results:
            names = list(dict.fromkeys(name for result in results for name in result["us"] or result["values"]))
            heads = [*names, suite.floor] if suite.floor else names
            lines += ["", f"### {suite.title}", "", f"| | {' | '.join(heads)} |", "|---|" + "--:|" * len(heads)]
            for result in results:
                cells = [*(_cell(result, name, suite) for name in names), _figure(result["floor_us"], suite.us)]
                lines.append(f"| {result['name']} | {' | '.join(cells[: len(heads)])} |")
            if notes := [NOTES[name] for name in names if name in NOTES]:
                lines += ["", *notes]
    return "\n".join(lines)
