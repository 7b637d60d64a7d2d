"""Source is believed only if it is the code that runs."""

import __future__

import ast
import inspect

import pytest
import torch
from transformers import LlamaForCausalLM, LlamaModel, LlavaModel

from liger_kernels._recognize.handing_on import hands_on
from liger_kernels._recognize.layer_stack import LayerStack, layer_stack
from liger_kernels._recognize.loss_flow import LossFlow, loss_flow
from liger_kernels._recognize.source import attributes, exact_tree, with_body
from liger_kernels._recognize.steps import followed_source

from .test_data_flow import LAYER, function_of


@pytest.mark.parametrize("text", [LAYER.replace("x + a", "x - a"), "\n" + LAYER, "def forward(", "", None])
def test_a_file_that_has_changed_or_gone(tmp_path, text):
    function, path = function_of(tmp_path, LAYER), tmp_path / "forward.py"
    path.unlink() if text is None else path.write_text(text)
    assert exact_tree(function) is None and followed_source(function) is None and not attributes(function)


@pytest.mark.parametrize(
    ("cls", "line", "is_accepted"),
    [
        (LlamaForCausalLM, "hidden_states = outputs.last_hidden_state", lambda f: isinstance(loss_flow(f), LossFlow)),
        (LlamaModel, "self.norm(hidden_states)", lambda f: isinstance(layer_stack(f), LayerStack)),
        (LlavaModel, "inputs_embeds=inputs_embeds, **kwargs)", lambda f: hands_on(f, "language_model")),
    ],
)
def test_no_reader_believes_an_edit_that_keeps_every_name(tmp_path, cls, line, is_accepted):
    plain = inspect.unwrap(cls.forward)
    text = ast.unparse(exact_tree(plain))
    assert line in text
    for number, imported in enumerate((text, text.replace(line, f"{line} * 2"))):
        (path := tmp_path / f"{number}.py").write_text(text)
        exec(compile(imported, path, "exec"), namespace := dict(plain.__globals__, auto_docstring=lambda f: f))
        assert is_accepted(inspect.unwrap(namespace["forward"])) == (imported is text)


def test_a_file_that_is_imported_again(tmp_path):
    for text in LAYER, LAYER.replace("x + a", "x + 2 * a"):
        assert ast.dump(exact_tree(function_of(tmp_path, text))) == ast.dump(ast.parse(text).body[0])


def test_a_cell_of_a_notebook(tmp_path):
    (path := tmp_path / "cell.py").write_text("import torch\ndef forward(x):\n    return torch.sin(x)\n")
    namespace = {}
    for statement in ast.parse(path.read_text()).body:
        exec(compile(ast.Module([statement], []), path, "exec", __future__.annotations.compiler_flag), namespace)
    assert ast.unparse(exact_tree(namespace["forward"]).body[0]) == "return torch.sin(x)"


def test_a_copy_with_other_statements_keeps_its_globals_and_defaults(tmp_path):
    function = function_of(tmp_path, "def forward(x, *, times=3):\n    return x\n")
    changed = with_body(function, ast.parse("return sin(forward(x)) * times").body, {"sin": torch.sin})
    assert changed(torch.ones(())) == torch.ones(()).sin() * 3 and changed.__name__ == "forward"
