"""What is read from the source of a layer's forward."""

import ast

import pytest
from torch import nn

from liger_kernels._recognize import layer_flow as flow
from liger_kernels._recognize.steps import followed_source, steps_of
from liger_kernels._recognize.syntax import as_question


def function_of(tmp_path, source):
    (path := tmp_path / "forward.py").write_text(source)
    exec(compile(source, path, "exec"), namespace := {})
    return namespace["forward"]


LAYER = """def forward(self, x, mask=None, **rest):
    a, _ = self.attention(self.first(x), mask=mask, **rest)
    h = x + a
    return h + self.mlp(self.second(h))
"""
PARTS = dict.fromkeys(("first", "second", "after"), flow.Part("norm"))
PARTS |= {"attention": flow.Part("other", input_name="hidden"), "mlp": flow.Part("mlp")}
FIRST = flow.NormProjections("first", "attention")
SECOND = flow.NormMlp("second", "mlp", of_sum=True, gives="s + y", ends_layer=True)
BESIDE, SUM = flow.NormOfResidual("first"), flow.SumNorm("second")


def layer_with(**settings):
    layer = nn.ModuleDict({name: nn.Identity() for name in PARTS})
    vars(layer).update(settings)
    return layer


def fusions_of(tmp_path, source, **settings):
    steps = flow.with_fusions(steps_of(function_of(tmp_path, source), layer_with(**settings)).body, PARTS)
    return [(type(step.fusion), step.fusion) for step in steps if isinstance(step, flow.FusedStep)]


@pytest.mark.parametrize(
    ("old", "new", "fusions"),
    [
        ("", "", [FIRST, SECOND]),
        ("(self.first(x), mask=mask", "(mask=mask, hidden=self.first(x)", [FIRST, SECOND]),
        ("(self.first(x), mask=mask", "(mask=self.first(x), hidden=mask", [BESIDE, SECOND]),
        ("self.first(x), mask=mask", "(mask), self.first(x)", [BESIDE, SECOND]),
        ("mask=mask", "mask=mask.float()", [BESIDE, SECOND]),
        ("a, _ = self.attention(self.first(x)", "n = self.first(x); a, _ = self.attention(n, n", [BESIDE, SECOND]),
        ("x + a", "x - a", [FIRST, SECOND._replace(of_sum=False)]),
        ("x + a", "x + a\n    h.mul_(2)", [FIRST, SECOND._replace(of_sum=False)]),
        ("x + a", "x + a if mask else x", [FIRST, SECOND._replace(of_sum=False)]),
        ("x + a", "x + a * self.scale", [FIRST, flow.ScaledSum("scale"), SECOND._replace(of_sum=False)]),
        ("x + a", "x + self.after(a)", [FIRST, flow.NormSum("after", None), SECOND._replace(of_sum=False)]),
        ("(h))", "(h)), a", [FIRST, SECOND._replace(ends_layer=False)]),
        ("(h))", "(h)), h", [FIRST, SECOND._replace(gives="y, s", ends_layer=False)]),
        ("return h + ", "return ", [FIRST, flow.NormMlp("second", "mlp", of_sum=False, gives="y")]),
        ("return h + self.mlp(self.second(h))", "n = self.second(h); return h + self.mlp(n), n", [FIRST, SUM]),
    ],
)  # fmt: skip
def test_only_steps_that_follow_each_other_and_hide_nothing_are_fused(tmp_path, old, new, fusions):
    assert fusions_of(tmp_path, LAYER.replace(old, new)) == [(type(fusion), fusion) for fusion in fusions]


@pytest.mark.parametrize(
    "line",
    [
        "self.last = h",
        "me = self",
        "later = lambda: h",
        "seen = locals()",
        "parts = [h * i for i in mask]",
        "print(g := h)",
        "del a",
    ],
)
def test_a_forward_whose_values_cannot_be_followed(tmp_path, line):
    assert followed_source(function_of(tmp_path, LAYER.replace("x + a", f"x + a\n    {line}"))) is None


BRANCHES = LAYER.replace("    h = x + a", "    if self.kind == 'a':\n        h = x + a\n    else:\n        h = x - a")


def test_a_branch_on_a_setting_is_taken_and_remembered(tmp_path):
    function = function_of(tmp_path, BRANCHES)
    for kind, other, operator in ("a", "b", "+"), ("b", "a", "-"):
        steps = steps_of(function, layer_with(kind=kind))
        assert f"= x {operator} a#" in "\n".join(map(ast.unparse, steps.body))
        assert not any(isinstance(step, ast.If) for step in steps.body)
        holds = as_question(steps.conditions)
        assert holds(layer_with(kind=kind)) and not holds(layer_with(kind=other))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.kind == 'a'", "mask is None"),
        ("self.kind", "self.attention.kind"),
        ("self.kind", "self.missing"),
        ("    if self", "    self.choose_kind()\n    if self"),
        ("    if self", "    choose_kind(self)\n    if self"),
    ],
)
def test_any_other_branch_waits_for_the_call(tmp_path, old, new):
    steps = steps_of(function_of(tmp_path, BRANCHES.replace(old, new)), layer_with(kind="a"))
    assert not steps.conditions and any(isinstance(step, ast.If) for step in steps.body)
