"""`patch` and `unpatch`: a walk over one model's modules."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from .attention import attention_swap
from .blocks import mlp_swap, norm_swap
from .layer import layer_swap
from .loss import head_owner, loss_swap
from .swap import Left, Swap, put, runs_class_forward, take_back


@dataclass
class PatchReport:
    """By module name ("" is the model): the kernel that each now runs, or why it stays as it was."""

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        lines = []
        for verb, entries in (("swapped", self.swapped), ("left", self.left)):
            counts = Counter((self.classes[name], text) for name, text in entries.items())
            lines += [f"{verb:7} {count:4} x {cls}: {text}" for (cls, text), count in counts.items()]
        return "\n".join(lines) or "no norm, gated MLP, RoPE or loss was found"


def check_switches(switches: dict[str, object]) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if switches.get("cross_entropy") and switches.get("fused_linear_cross_entropy"):
        raise ValueError("cross_entropy and fused_linear_cross_entropy cannot both be True")


def patch(
    model: nn.Module,
    *,
    rope: bool = True,
    rms_norm: bool = True,
    layer_norm: bool = True,
    glu: bool = True,
    relu_squared: bool = True,
    cross_entropy: bool = False,
    fused_linear_cross_entropy: bool | None = None,
    fuse_layers: bool = True,
) -> PatchReport:
    """Puts the kernels into this model and no other, in place of whatever an earlier call put there.

    `glu` covers SwiGLU and GeGLU. With `fused_linear_cross_entropy`, the default unless `cross_entropy` is set,
    training with labels never computes all the logits and returns None for them. `cross_entropy` keeps the logits.
    `fuse_layers` joins the kernels of a transformer layer with each other, its linear layers and its residuals.
    """
    fuse = not cross_entropy if fused_linear_cross_entropy is None else fused_linear_cross_entropy
    switches: dict[str, object] = {"rope": rope, "rms_norm": rms_norm, "layer_norm": layer_norm, "glu": glu}
    switches |= {"relu_squared": relu_squared, "cross_entropy": cross_entropy, "fused_linear_cross_entropy": fuse}
    switches["fuse_layers"] = fuse_layers
    check_switches(switches)
    unpatch(model)
    report = PatchReport()
    served: set[nn.Module] = set()  # their head's loss is that of a model around them
    rules: list[Callable[[nn.Module], Swap | Left | None]] = [  # each builds on what those before it have swapped
        lambda module: norm_swap(module) or mlp_swap(module, fuse_layers) or loss_swap(module, not cross_entropy),
        lambda module: attention_swap(module, fuse_layers),
        layer_swap,
    ]
    for rule, (name, module) in itertools.product(rules, model.named_modules()):
        found = None if name in report.classes or module in served else rule(module)
        if found is None:
            continue
        if isinstance(found, Swap) and found.switch.endswith("cross_entropy"):
            served.add(head_owner(module))
        report.classes[name] = type(module).__name__
        if isinstance(found, Left):
            report.left[name] = found.reason
        elif not switches[found.switch]:
            report.left[name] = f"{found.switch} is off"
        elif not runs_class_forward(module):
            report.left[name] = "kernelize or another tool has given it a forward of its own"
        else:
            put(module, found._replace(note=""))
            report.swapped[name] = f"{found.switch}, {found.note}" if found.note else found.switch
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every patched module of the model its own class back."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        take_back(module)
