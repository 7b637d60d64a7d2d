"""What the programs here share: a record of Triton launches, and a small model."""

import contextlib
import importlib
from unittest import mock

import torch


def best_device():
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")


@contextlib.contextmanager
def launches(package):
    """Yields a list that gains an (op's folder, phase) for each Triton launch by this copy of the package."""
    launch = importlib.import_module(f"{package.__name__}._runtime.launch").Launch
    call, record = launch.__call__, []

    def recorded(self, *tensors):
        call(self, *tensors)
        op = self.kernel.fn.__module__.split(".")[-2]
        phase = "inference" if torch.is_inference_mode_enabled() else "forward"
        record.append((op, "backward" if torch._C._current_graph_task_id() >= 0 else phase))

    with mock.patch.object(launch, "__call__", recorded):
        yield record


def assert_ran(record, ops, phases=("inference", "forward", "backward")):
    missing = {(op, phase) for op in ops for phase in phases} - set(record)
    assert not missing, f"no Triton launch for {sorted(missing)}; saw {sorted(set(record))}"


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


def save_small_llama(directory):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = LlamaConfig(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1, **sizes)
    LlamaForCausalLM(config).save_pretrained(directory)


def assert_swapped(model, package):
    """Every hook of a Llama runs the layer of this copy of the package."""
    block, layers = model.model.layers[0], package.layers
    (rotary,) = block.self_attn._kernel_funcs.values()
    for module in (block.input_layernorm, block.post_attention_layernorm, model.model.norm):
        assert module.forward.__func__ is layers.LigerRMSNorm.forward
    assert rotary.forward.__func__ is layers.liger_rotary_pos_emb_layer.forward
    assert block.mlp.act_fn.forward.__func__ is layers.LigerSiLU.forward


def unswap(model):
    for module in model.modules():
        for hooked in (module, *getattr(module, "_kernel_funcs", {}).values()):
            if hasattr(hooked, "kernel_layer_name"):
                vars(hooked).pop("forward", None)


def assert_swaps_in_both_modes(model, package, device):
    """Through `kernelize`, then through transformers, for a model that claims to be on `device`."""
    from kernels import Mode, kernelize

    for mode in (Mode.INFERENCE, Mode.TRAINING):
        for compiled in (mode, mode | Mode.TORCH_COMPILE):
            unswap(model)
            assert_swapped(kernelize(model, mode=compiled, device=device, use_fallback=False), package)
    with mock.patch.object(type(model), "device", torch.device(device)):
        for step in (lambda: model.set_use_kernels(True), model.train, model.eval):
            unswap(model)
            step()
            assert_swapped(model, package)
