"""What is read from the source of a layer's forward, and of attention's."""

import pytest

from liger_kernels._recognize import attention_flow, layer_flow


def function_of(tmp_path, source):
    (path := tmp_path / "forward.py").write_text(source)
    exec(compile(source, path, "exec"), namespace := {})
    return namespace["forward"]


LAYER = """def forward(self, x, mask=None, **rest):
    a, _ = self.attention(self.first(x), mask=mask, **rest)
    h = x + a
    return h + self.mlp(self.second(h))
"""
ATTENTION = """def forward(self, x, cos, sin):
    shape = x.shape
    q = self.q_norm(self.q_proj(x).view(shape)).transpose(1, 2)
    k = self.k_norm(self.k_proj(x).view(shape).transpose(1, 2))
    q, k = rotary(q, k, cos, sin)
    return attend(q, k)
"""


def test_the_known_forms_are_read(tmp_path):
    layer = layer_flow.pre_norm_layer(function_of(tmp_path, LAYER))
    assert layer.parts == ("first", "attention", None, "second", "mlp", None)
    assert layer.call == layer_flow.AttentionCall(None, (("mask", "mask"),), passes_rest=True, returns_pair=True)
    attention = function_of(tmp_path, ATTENTION)
    assert attention_flow.projections(attention) == ("q_proj", "k_proj")
    assert attention_flow.head_norms(attention, "rotary") == ("q_norm", "k_norm")
    exec(LAYER, namespace := {})
    assert layer_flow.pre_norm_layer(namespace["forward"]) is None  # it has no source


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x + a", "x + 0.5 * a"),
        ("x + a", "x - a"),
        ("x + a", "x + a\n    self.count(h)"),
        ("x + a", "x + a\n    y = h.mul_(2)"),
        ("x + a", "x + a\n    self.last = h"),
        ("x + a", "x + a if mask else x"),
        ("second(h)", "second(x)"),
        ("second(h)", "second(x + a)"),
        ("h + self", "x + self"),
        ("self.first(x)", "x"),
        ("mask=mask", "mask=None"),
        ("mask=mask", "mask=x"),
        ("mask=mask", "mask"),
        ("a, _ =", "_, a ="),
        ("    a, _", "    mask = None\n    a, _"),
        ("(h))", "(h)), a"),
    ],
)
def test_a_layer_that_differs_is_not_taken(tmp_path, old, new):
    assert layer_flow.pre_norm_layer(function_of(tmp_path, LAYER.replace(old, new))) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("attend(q, k)", "attend(q, k) + x"),
        ("x.shape", "x.shape, x.dtype"),
        ("shape = x.shape", "shape = x = x.shape"),
        ("self.k_proj(x)", "(self.k_proj(x) if cos else sin)"),
        ("attend(q, k)", "attend(q, k, self.k_proj.weight)"),
    ],
)
def test_projections_of_an_input_with_other_uses_are_not_taken(tmp_path, old, new):
    assert not attention_flow.projections(function_of(tmp_path, ATTENTION.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    q, k = rotary", "    if cos:\n        q, k = rotary"),
        ("    q, k = rotary", "    v = q\n    q, k = rotary"),
        ("    q, k = rotary", "    v = 2 * k\n    v = None\n    q, k = rotary"),
        ("q, k = rotary", "q, turned = rotary"),
        ("rotary(q, k,", "rotary(2 * q, k,"),
        ("cos, sin)\n", "cos, k)\n"),
        (")).transpose(1, 2)", ")).transpose(2, 3)"),
        ("attend(q, k)", "attend(q, self.k_norm(k))"),
    ],
)
def test_head_norms_with_other_uses_are_not_taken(tmp_path, old, new):
    assert not attention_flow.head_norms(function_of(tmp_path, ATTENTION.replace(old, new)), "rotary")
