"""The page of supported models."""

from .results import CANNOT_TRAIN, CAUSAL, CRASHED, IMAGE_TEXT, NOT_SHRUNK, RIGHT, WITH_LORA, WRONG


def _ran_in(*kinds):
    return lambda result: any(kind in result.ran for kind in kinds)


def _named(word):
    """For a kernel or fusion that may run in any kind of module."""
    return lambda result: any(word in name for kind, names in result.ran.items() if kind != WITH_LORA for name in names)


#: Each column's meaning, and whether a result has it.
COLUMNS = {
    "Loss": ("the head and the loss as one", lambda result: not result.why_loss_stays),
    "Layers": ("a [fusion](models.md#fused-layers) of a whole layer's parts", _ran_in("fuse_layers")),
    "Norms": ("RMSNorm or LayerNorm", _ran_in("rms_norm", "layer_norm")),
    "RoPE": ("rotary embeddings", _named("rope")),
    "MLP": ("a gated MLP or squared ReLU", _ran_in("glu", "relu_squared")),
    "Experts": ("routed experts", _ran_in("experts")),
    "Conv": ("the causal convolution", _named("conv")),
    "Padding": ("[skipped padding](fine-tuning.md#padding)", _named("skip_padding")),
    "LoRA": ("[fused adapters](fine-tuning.md)", lambda result: "lora" in result.ran.get(WITH_LORA, ())),
}
_TITLES = {CAUSAL: "Causal language models", IMAGE_TEXT: "Image-text models"}
_INTRODUCTION = """\
# Supported models

No list decides what is patched: `patch` and `use_kernels=True` fuse whatever they [verify](models.md#which-models), in
remote code too. This page says what that comes to for each causal and image-text model type of transformers.
`python -m tests.sweep` writes it. This run: {settings}.

Each type is shrunk to a width of 32 and one layer of each kind that its default config has, with random fp32 weights.
The loss must match the plain model's within 1e-4 and every gradient within 1e-3, on whole rows and on a padded batch
with `num_items_in_batch`{lora}.
The patch that `use_kernels=True` makes must also give the plain model's logits.
A released model may have other settings, so ask [`last_step`](models.md#what-ran) about yours.
"""


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def _columns(results):
    has_lora = any("LoRA" in result.steps for result in results)
    return {name: column for name, column in COLUMNS.items() if name != "LoRA" or has_lora}


def summary(results):
    def row(name, meaning, test):
        return [name, meaning, *(sum(test(each) for each in results if each.kind == kind) for kind in _TITLES)]

    def of_right(test):
        return lambda result: result.verdict == RIGHT and test(result)

    def verdict(*verdicts):
        return lambda result: result.verdict in verdicts

    rows = [
        row("Types", "in transformers", lambda result: True),
        row("Not compared", "cannot be shrunk, or the plain model does not train", verdict(NOT_SHRUNK, CANNOT_TRAIN)),
        row("Wrong", "the loss, a gradient or the logits differ", verdict(WRONG)),
        row("Crashed", "an error, or out of time or memory", verdict(CRASHED)),
        row("Right", "match the plain model", verdict(RIGHT)),
        row("Image", "the batch had an image in each row", of_right(lambda result: result.has_image)),
        *(row(name, meaning, of_right(test)) for name, (meaning, test) in _columns(results).items()),
        row("Deferred", "the loss as `use_kernels=True` fuses it", of_right(lambda result: result.is_deferred)),
    ]
    return _table(["", "Means", "Causal", "Image-text"], rows)


def _by_reason(results, reason_of):
    names = {}
    for result in results:
        names.setdefault(reason_of(result), {})[result.model_type] = None
    return _table(["Types", "Reason"], [[", ".join(types), reason] for reason, types in names.items()])


def page(results):
    results = sorted(results, key=lambda result: (result.model_type, result.kind))
    right, columns = [result for result in results if result.verdict == RIGHT], _columns(results)
    settings = "; ".join(sorted({result.setting for result in results} - {""}))
    lora = ", and with LoRA on every linear layer where PEFT allows that" if "LoRA" in columns else ""
    parts = [_INTRODUCTION.format(settings=settings, lora=lora), summary(results)]
    parts.append(
        "A mark below means that this ran in at least one module of the model. A model may have no such module.\n"
    )
    for kind, title in _TITLES.items():
        tests = {"Image": lambda result: result.has_image} if kind == IMAGE_TEXT else {}
        tests |= {name: test for name, (_, test) in columns.items()}
        of_kind = (result for result in right if result.kind == kind)
        rows = [[each.model_type, *("✓" if test(each) else "" for test in tests.values())] for each in of_kind]
        parts += [f"## {title}\n", _table(["Type", *tests], rows)]
    parts += [
        "## Where the loss stays\n",
        "These models run their own loss and return their logits.\n",
        _by_reason([result for result in right if result.why_loss_stays], lambda result: result.why_loss_stays),
        "## Not shown to be right\n",
        _by_reason([each for each in results if each.verdict != RIGHT], lambda each: f"{each.verdict}: {each.detail}"),
    ]
    return "\n".join(parts)
