"""What is read from the source of a layer's forward."""

import pytest

from liger_kernels._recognize import layer_flow


def function_of(tmp_path, source):
    (path := tmp_path / "forward.py").write_text(source)
    exec(compile(source, path, "exec"), namespace := {})
    return namespace["forward"]


LAYER = """def forward(self, x, mask=None, **rest):
    a, _ = self.attention(self.first(x), mask=mask, **rest)
    h = x + a
    return h + self.mlp(self.second(h))
"""


def test_the_known_forms_are_read(tmp_path):
    layer = layer_flow.pre_norm_layer(function_of(tmp_path, LAYER))
    assert layer.parts == ("first", "attention", None, "second", "mlp", None)
    assert layer.call == layer_flow.AttentionCall(None, (("mask", "mask"),), passes_rest=True, returns_pair=True)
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
