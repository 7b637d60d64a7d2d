"""What was saved whole opens, and trains to the same values. saved.py describes the files."""

import copy
import io
import pickle
import pickletools
import re
import sys
from pathlib import Path

import pytest
import torch

import liger_kernels
from liger_kernels._register import ImportedLayer

from ..hub.harness import ROOT, SOURCE, build_project, python
from ..oracle import recording
from ..patching.models import build, need_to_pickle
from .saved import MODELS, module_classes, saved_model, saved_modules, train_model, train_module

FORMAT_1 = Path(__file__).with_name("format_1")
IN_INTERPRETER = liger_kernels._runtime.route(torch.ones(1)) != "reference"


def need_to_open(name):
    if b"kernels._internals" in (FORMAT_1 / f"{name}.pt").read_bytes():
        pytest.importorskip("kernels._internals", reason="the plain model's hooks in this file need kernels 0.19")


def load(name):
    need_to_open(name)
    return torch.load(FORMAT_1 / f"{name}.pt", weights_only=False)


def assert_trains_as_before(saved):
    """On the CPU, where the values were taken. Without the interpreter the references run there."""
    with recording() as kernels:
        values = train_model(saved["model"], saved["inputs"])
    torch.testing.assert_close(values, saved["values"], rtol=1e-4, atol=1e-5)
    assert len(kernels) == saved["launches"] * IN_INTERPRETER


def assert_modules_train_as_before(saved):
    classes = module_classes(liger_kernels)
    for path, entry in saved.items():
        assert type(entry["module"]) is classes[path]
        for got, want in zip(train_module(entry["module"], entry["inputs"]), entry["values"], strict=True):
            # Matmuls round differently with another number of threads, so a small element may be far off.
            assert got.shape == want.shape and (got - want).norm() <= 1e-4 * want.norm() + 1e-5, path


@pytest.mark.parametrize("name", [*MODELS, "hub_qwen3"])
def test_a_model_of_format_1(name):
    # First, since transformers records a router's logits only for a class that it has built in this process.
    plain = build(name.removeprefix("hub_"))
    if name == "gemma4_text" and "eps" in vars(plain.model.norm):
        pytest.skip("the plain model's norms in this file need transformers 5.27, which has renamed their eps")
    saved = load(name)
    if name == "qwen3_moe":  # the sort and the matmuls of its two layers of experts are our kernels too
        saved["launches"] += 2 * 11
    assert_trains_as_before(saved)
    assert list(saved["model"].state_dict()) == list(plain.state_dict())
    liger_kernels.unpatch(saved["model"])
    assert [type(module) for module in saved["model"].modules()] == [type(module) for module in plain.modules()]


@pytest.mark.parametrize("name", ["modules", "hub_modules"])
def test_the_modules_of_format_1(name):
    saved = load(name)
    assert len(saved) == 53
    assert_modules_train_as_before(saved)


def names_of_ours(value):
    strings = (argument for _, argument, _ in pickletools.genops(pickle.dumps(value, 2)) if isinstance(argument, str))
    return {string for string in strings if "liger_kernels" in string}


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_names_only_restore(name):
    need_to_pickle(build(name))
    saved = saved_model(liger_kernels, name)
    assert names_of_ours(saved) == {"liger_kernels.saving restore"}
    assert_trains_as_before(reloaded(saved))


@pytest.mark.slow
def test_the_modules_and_a_registered_layer_name_only_restore():
    saved, layer = saved_modules(liger_kernels), ImportedLayer(liger_kernels.layers.LigerRMSNorm)
    assert names_of_ours((saved, layer)) == {"liger_kernels.saving restore"}
    assert_modules_train_as_before(reloaded(saved))
    assert reloaded(layer) == layer


def test_a_module_opens_with_weights_only_if_its_class_is_allowed():
    torch.save(liger_kernels.LigerRMSNorm(4), file := io.BytesIO())
    with torch.serialization.safe_globals([liger_kernels.LigerRMSNorm, set]):
        assert torch.load(io.BytesIO(file.getvalue())).weight.shape == (4,)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("package", ["liger_kernels", "_liger_kernels_cuda_0123456789ab"])
@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("ops.norm", "rms_norm"),
        ("ops.glu", "glu"),
        ("ops.rope", "rope"),
        ("ops.norm_rope", "rms_norm_rope"),
        ("ops.norm_variants", "liger_dyt"),
        ("nn.rows", "liger_softmax"),
        ("nn.functional", "liger_swiglu"),
        ("losses.cross_entropy", "CrossEntropyOutput"),
    ],
)
def test_a_function_that_a_module_of_format_1_holds(package, path, name):
    expected = getattr(liger_kernels, name, None) or getattr(liger_kernels.nn, name)
    assert pickle.loads(f"c{package}.{path}\n{name}\n.".encode()) is expected
    assert not [name for name in sys.modules if name.startswith("_liger_kernels_cuda_0123")]


class OwnNorm(liger_kernels.LigerRMSNorm):
    pass


def test_a_user_s_subclass_stays_itself():
    assert type(reloaded(OwnNorm(4))) is type(copy.deepcopy(OwnNorm(4))) is OwnNorm


@pytest.mark.parametrize("arguments", [(3, "nn.LigerRMSNorm"), (2, "nn.LigerNothing")])
def test_a_later_release_s_pickle_is_refused(arguments):
    with pytest.raises(ValueError, match="upgrade"):
        liger_kernels.saving.restore(*arguments)


def test_a_class_that_has_changed_since_is_restored_plain(monkeypatch):
    model = build("llama")
    liger_kernels.patch(model)
    data, plain = pickle.dumps(model.model.norm), type(build("llama").model.norm)
    monkeypatch.setattr(plain, "forward", lambda self, x: x.clamp(-1, 1))
    with pytest.warns(UserWarning, match="restored without its kernels"):
        assert type(pickle.loads(data)) is plain


LOAD_A_BUILD = """
import sys
from importlib.util import module_from_spec, spec_from_file_location

name = "_liger_kernels_cpu_0123456789ab"
spec = spec_from_file_location(name, f"{sys.argv[1]}/__init__.py")
sys.modules[name] = build = module_from_spec(spec)
spec.loader.exec_module(build)
"""

WITH_ONLY_A_BUILD = f"""
import copy, pickle, sys, torch
sys.path[:] = [path for path in sys.path if not path.endswith("torch-ext")]
{LOAD_A_BUILD}
for file in sys.argv[2:]:
    saved = torch.load(file, weights_only=False)
    model = copy.deepcopy(saved["model"])
    assert type(type(model)._liger_swap).__module__.startswith(name)
    torch.testing.assert_close(model(**saved["inputs"]).loss, saved["values"][0])
assert type(pickle.loads(pickle.dumps(build.LigerRMSNorm(8)))) is build.LigerRMSNorm
torch.save(build.LigerRMSNorm(8), "norm.pt")
with torch.serialization.safe_globals([build.LigerRMSNorm, set]):
    assert type(torch.load("norm.pt")) is build.LigerRMSNorm
"""

BESIDE_A_BUILD = f"""
import liger_kernels, torch
torch.save(liger_kernels.LigerRMSNorm(8), "norm.pt")
torch.serialization.clear_safe_globals()  # of two that have one name, torch takes either
{LOAD_A_BUILD}
with torch.serialization.safe_globals([liger_kernels.LigerRMSNorm, set]):
    assert type(torch.load("norm.pt")) is liger_kernels.LigerRMSNorm
"""


@pytest.mark.slow
def test_weights_only_opens_the_packages_module_as_its_own_beside_a_hub_build(tmp_path):
    build_project(ROOT, tmp_path)
    python("-c", BESIDE_A_BUILD, tmp_path / "torch-cpu", path=[SOURCE], cwd=tmp_path)


@pytest.mark.slow
def test_a_hub_build_saves_no_id_and_opens_every_format_by_itself(tmp_path):
    need_to_open("qwen3")
    need_to_pickle(build("qwen3"))
    build_project(ROOT, tmp_path)
    variant, ours = tmp_path / "torch-cpu", tmp_path / "hub_qwen3.pt"
    python("-m", "tests.promises.saved", tmp_path, "--build", variant, path=[SOURCE], cwd=ROOT)
    for file in ours, tmp_path / "hub_modules.pt":
        assert not re.search(rb"_liger_kernels_", file.read_bytes())
    assert_trains_as_before(torch.load(ours, weights_only=False))
    python("-c", WITH_ONLY_A_BUILD, variant, ours, FORMAT_1 / "qwen3.pt", FORMAT_1 / "hub_qwen3.pt", cwd=tmp_path)
    (tmp_path / "liger_kernels").mkdir()  # an installed release that has no `saving`
    (tmp_path / "liger_kernels" / "__init__.py").touch()
    python("-c", WITH_ONLY_A_BUILD, variant, ours, cwd=tmp_path)
