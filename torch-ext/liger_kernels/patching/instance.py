"""`patch` and `unpatch`: a walk over one model's modules."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from .head.weight import head_owner
from .integrations import trl
from .integrations.hub_layers import drop_layer, has_layer_that_gives_way, runs_layer
from .modules.adapted_experts import find_adapted_experts
from .modules.attention import find_attention
from .modules.causal_conv import find_convolution
from .modules.decoder_layer import find_layer
from .modules.dense_experts import find_dense_experts
from .modules.hyper_connections import find_hyper_connection, find_stream_mixing
from .modules.mlps import find_mlp
from .modules.norms import find_norm
from .record import forget
from .stack.replay import forget_graphs
from .subclass import Found, Left, Swap, put, take_back
from .switches import Switches, check_switches, is_model
from .whole_model import ModelSwap, find_loss
from .wrappers import runs_class_forward


@dataclass
class PatchReport:
    """By module name ("" is the model): the kernel that each was given, or why it stays as it was.

    A hook or a call's arguments can switch a fusion off later. `last_step` says what really ran.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict, repr=False)

    def add(self, name: str, module: nn.Module, found: Swap[Any] | Left) -> None:
        self.classes[name] = type(module).__name__
        if isinstance(found, Left):
            self.left[name] = found.reason
        else:
            self.swapped[name] = f"{found.switch}, {found.note}" if found.note else found.switch

    def __str__(self) -> str:
        lines = []
        for verb, entries in (("swapped", self.swapped), ("left", self.left)):
            counts = Counter((self.classes[name], text) for name, text in entries.items())
            lines += [f"{verb:7} {count:4} x {cls}: {text}" for (cls, text), count in counts.items()]
        return "\n".join(lines) or "no norm, gated MLP, RoPE or loss was found"


class Rule(NamedTuple):
    """`find` gives None for a module of another kind. `switch` names the kind in a report."""

    switch: str
    find: Callable[[nn.Module, Switches], Found]


#: Each builds on what those before it have swapped.
RULES = (
    Rule("norm", lambda module, switches: find_norm(module)),
    Rule("glu", lambda module, switches: find_mlp(module, fuse=switches.fuse_layers)),
    Rule("glu", lambda module, switches: find_dense_experts(module, fuse=switches.fuse_layers)),
    Rule("glu", lambda module, switches: find_adapted_experts(module, fuse=switches.fuse_layers)),
    Rule("rope", lambda module, switches: find_attention(module, fuse=switches.fuse_layers, conv=switches.causal_conv)),
    Rule("causal_conv", lambda module, switches: find_convolution(module)),
    Rule("hyper_connections", lambda module, switches: find_hyper_connection(module)),
    Rule("hyper_connections", lambda module, switches: find_stream_mixing(module)),
    Rule("fuse_layers", lambda module, switches: find_layer(module)),
)
_LOSS = Rule("loss", find_loss)


def decide(rule: Rule, module: nn.Module, switches: Switches) -> Found:
    found = rule.find(module, switches)
    if not isinstance(found, Swap):
        return found
    if not getattr(switches, found.switch):
        layer = ", and a layer from kernelize or use_kernels runs instead" if runs_layer(module) else ""
        return Left(f"{found.switch} is off{layer}")
    if not (runs_class_forward(module) or has_layer_that_gives_way(module) or trl.head_of(module)):
        return Left("kernelize or another tool has given it a forward of its own")
    return found


def decide_loss(model: nn.Module, switches: Switches) -> Found:
    return decide(_LOSS, model, switches)


def _patch_models(root: nn.Module, switches: Switches, report: PatchReport) -> None:
    """Every transformers model gets our class, with or without our loss, so that it notes its steps and meets TRL."""
    served: set[nn.Module | None] = set()  # their head's loss is that of a model around them
    parts: set[nn.Module] = set()  # of a transformers model
    for name, module in root.named_modules():
        found = None if module in served else decide_loss(module, switches)
        if isinstance(found, Swap):
            served.add(head_owner(module))
        if found is not None:
            report.add(name, module, found)
        if is_model(module):
            with_loss = isinstance(found, Swap)
            put(module, ModelSwap(switches, with_loss=with_loss, is_part=with_loss and module in parts))
            parts.update(module.modules())
            if trl.head_of(module) is not None:
                report.left.pop(name, None)
                report.swapped.pop(name, None)
                obstacle = trl.take_over(module, switches)
                report.add(name, module, Left(obstacle) if obstacle else ModelSwap(switches, note="for TRL"))


def patch_with(model: nn.Module, switches: Switches) -> PatchReport:
    unpatch(model)
    report = PatchReport()
    _patch_models(model, switches, report)
    others = [(name, module) for name, module in model.named_modules() if not is_model(module)]
    for rule, (name, module) in itertools.product(RULES, others):
        found = None if name in report.classes else decide(rule, module, switches)
        if isinstance(found, Swap):
            drop_layer(module)
            put(module, found)
        if found is not None:
            report.add(name, module, found)
    return report


def patch(
    model: nn.Module,
    *,
    rope: bool = True,
    rms_norm: bool = True,
    layer_norm: bool = True,
    glu: bool = True,
    relu_squared: bool = True,
    hyper_connections: bool = True,
    causal_conv: bool = True,
    cross_entropy: bool = False,
    fused_linear_cross_entropy: bool | None = None,
    fuse_layers: bool = True,
    log_probs: bool = True,
    skip_padding: bool | None = None,
    replay: bool = False,
) -> PatchReport:
    """Puts the kernels into this model and no other, in place of whatever an earlier call put there.

    `glu` covers SwiGLU and GeGLU. With `fused_linear_cross_entropy`, the default unless `cross_entropy` is set,
    training with labels never computes all the logits and returns None for them. `cross_entropy` keeps the logits.
    `hyper_connections` covers the residual streams of DeepSeek V4 and its kin.
    `causal_conv` covers the short convolution of Mamba, linear attention and LFM2.
    `fuse_layers` joins the kernels of a transformer layer with each other, its linear layers and its residuals.
    With `log_probs`, TRL's trainers take their log-probabilities from `linear_log_probs`.
    The layers leave out a batch's padding wherever no caller can see its outputs. `skip_padding=True` leaves it out
    elsewhere too, with zeros for those outputs, and False never does. `replay` runs the layers of a small training
    step from CUDA graphs.
    """
    if fused_linear_cross_entropy is None:
        fused_linear_cross_entropy = not cross_entropy
    switches = Switches(
        rope=rope,
        rms_norm=rms_norm,
        layer_norm=layer_norm,
        glu=glu,
        relu_squared=relu_squared,
        hyper_connections=hyper_connections,
        causal_conv=causal_conv,
        cross_entropy=cross_entropy,
        fused_linear_cross_entropy=fused_linear_cross_entropy,
        fuse_layers=fuse_layers,
        log_probs=log_probs,
        skip_padding=skip_padding,
        replay=replay,
    )
    check_switches(switches._asdict())
    return patch_with(model, switches)


def unpatch(model: nn.Module) -> None:
    """Gives every patched module of the model its own class back."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        take_back(module)
        if is_model(module):
            trl.give_back(module)
            forget(module)
            forget_graphs(module)
