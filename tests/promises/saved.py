"""Models and modules that are saved whole, each with the values that it trained to before it was saved.

`python -m tests.promises.saved FOLDER` writes them with whichever liger_kernels Python finds, and with
`--build VARIANT` with that variant of a Hub build. format_1/ was written by 5ea10d6, and is never written again.
"""

import argparse
import copy
import json
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import torch

from ..oracle import as_tuple, recording
from ..patching.models import batch, build

#: A family for each kind of patched module, with the arguments of `patch`.
MODELS = {
    "qwen3": {},
    "qwen3_moe": {},
    "qwen3_next": {"fuse_layers": False},
    "gemma4_text": {},
    "granite": {"cross_entropy": True},
    "nemotron": {},
    "qwen2_vl": {},
}
CONFIG = SimpleNamespace(
    hidden_size=8, intermediate_size=12, hidden_act="silu", mlp_multipliers=(0.5, 2), num_experts=2
)
GELU_CONFIG = SimpleNamespace(hidden_size=8, intermediate_size=12, hidden_act="gelu_pytorch_tanh")
#: For the constructors that have required ones.
KEYWORDS = {"nn.LigerMHC": {"hc": 3, "c": 8, "phi_dtype": torch.float32, "allow_fp32": True}}


def train_model(model, inputs):
    """The loss and the size of each gradient, for two steps. A copy trains, so that the model stays as it is."""
    model = copy.deepcopy(model)
    optimizer, values = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        values += [loss.detach(), *(p.grad.norm() for p in model.parameters() if p.grad is not None)]
    return values


def train_module(module, inputs):
    """The first result, and its gradients."""
    output = as_tuple(module(*inputs))[0]
    leaves = [t for t in (*inputs, *module.parameters()) if isinstance(t, torch.Tensor) and t.requires_grad]
    return [output.detach(), *torch.autograd.grad(output.sin().sum(), leaves)]


def _module_case(path):
    """The constructor's arguments and the forward's."""

    def noise(*shape):
        return torch.randn(shape, requires_grad=True)

    name = path.rpartition(".")[2]
    x, head, ids = noise(2, 3, 8), noise(11, 8), torch.randint(11, (2, 3))
    rows, flat_ids, teacher = noise(6, 8), ids.flatten(), (torch.randn(6, 8), torch.randn(11, 8))
    log_q, p = torch.randn(6, 11).log_softmax(-1).requires_grad_(), torch.randn(6, 11).softmax(-1)
    sampled = torch.full((2, 3), -2.0), ids[..., None], torch.full((2, 3, 1), -2.0)
    by_part_of_name = {
        "chunked_loss.LigerFusedLinearJSD": ((), (rows, head, *teacher, flat_ids)),
        "MegatronCrossEntropy": ((), (noise(2, 3, 11), ids)),
        "VocabParallel": ((), (noise(2, 3, 11), ids)),
        "MegatronRMSNorm": ((CONFIG, 8), (x,)),
        "ScoreCentering": ((), (x, head, ids, torch.ones(2, 3), torch.randn(2), *sampled)),
        "CETVD": ((), (log_q, p.log(), flat_ids)),
        "Cosine": ((), (rows, head, *teacher, flat_ids)),
        "DPO": ((), (head, x, ids, None, torch.randn(2, 3, 8), torch.randn(11, 8))),
        "CPO": ((), (head, x, ids)),
        "SimPO": ((), (head, x, ids)),
        "ORPO": ((), (head, x, ids)),
        "KTO": ((), (x, head, ids, None, torch.tensor([True, False]))),
        "GRPO": ((0.0,), (x, head, ids, torch.ones(2, 3), torch.randn(2))),
        "LinearCrossEntropy": ((), (head, rows, flat_ids)),
        "CrossEntropy": ((torch.rand(11),), (log_q, flat_ids)),
        "LinearJSD": ((), (rows, head, *teacher, flat_ids)),
        "LinearKL": ((), (rows, head, p)),
        "JSD": ((), (log_q, p.log())),
        "KLDIV": ((), (log_q, p)),
        "TVD": ((), (log_q, p)),
        "FusedAdd": ((8,), (x, noise(2, 3, 8))),
        "Modulated": ((8,), (x, noise(2, 8))),
        "GroupNorm": ((3, 3), (x,)),
        "PolyNorm": ((), (x,)),
        "Norm": ((8,), (x,)),
        "DyT": ((8,), (x,)),
        "GEGLU": ((GELU_CONFIG,), (x,)),
        "MLP": ((CONFIG,), (x,)),
        "Experts": ((CONFIG,), (x, ids[..., None] % 2, noise(2, 3, 1))),
        "Embedding": ((11, 8), (ids,)),
        "MultiToken": ((2, 2, 3, 1, 1, 1, 2), (noise(1, 2, 5, 5),)),
        "Neighborhood": ((8, 2, 3), (x,)),
        "MHC": ((torch.nn.Linear(8, 8),), (x,)),
    }
    matches = (case for part, case in by_part_of_name.items() if part in (path if "." in part else name))
    return next(matches, ((), (x,)))


def module_classes(package):
    """Every public module, by its path in the package."""
    namespaces = {"nn": package.nn, "nn.chunked_loss": package.nn.chunked_loss}
    values = {f"{prefix}.{name}": getattr(each, name) for prefix, each in namespaces.items() for name in each.__all__}
    values["layers.LigerQuickGELU"] = package.layers.LigerQuickGELU
    return {path: cls for path, cls in values.items() if isinstance(cls, type) and issubclass(cls, torch.nn.Module)}


def saved_modules(package):
    saved = {}
    for path, cls in module_classes(package).items():
        arguments, inputs = _module_case(path)
        module = cls(*arguments, **KEYWORDS.get(path, {}))
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter)
        saved[path] = {"module": module, "inputs": inputs, "values": train_module(module, inputs)}
    return saved


def saved_model(package, name):
    model, inputs = build(name, experts="grouped_mm" if "moe" in name else "eager"), batch(name)
    package.patch(model, **MODELS[name])
    with recording(package) as kernels:
        values = train_model(model, inputs)
    return {"model": model, "inputs": inputs, "values": values, "launches": len(kernels)}


def load_build(variant):
    """As `kernels` does: under the build's id."""
    name = json.loads((variant / "metadata.json").read_text())["id"]
    spec = spec_from_file_location(name, variant / "__init__.py")
    sys.modules[name] = package = module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--build", type=Path, metavar="VARIANT")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.build:
        package = load_build(options.build)
        torch.save(saved_modules(package), options.folder / "hub_modules.pt")
        torch.save(saved_model(package, "qwen3"), options.folder / "hub_qwen3.pt")
    else:
        import liger_kernels

        torch.save(saved_modules(liger_kernels), options.folder / "modules.pt")
        for name in MODELS:
            torch.save(saved_model(liger_kernels, name), options.folder / f"{name}.pt")


if __name__ == "__main__":
    main()
