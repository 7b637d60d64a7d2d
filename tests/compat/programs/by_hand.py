"""What programs do with Liger's helpers: wrap its loss, assign its forwards, and launch kernels of their own."""

import copy
import operator
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from liger_kernel import env_report
from liger_kernel.ops import utils
from liger_kernel.transformers import apply_liger_kernel_to_granite, functional
from liger_kernel.transformers.fsdp import _FSDPForwardRedirection
from liger_kernel.transformers.llama4_rope import apply_liger_llama4_rope_full
from liger_kernel.transformers.model import llama, output_classes
from liger_kernel.transformers.model.loss_utils import fixed_fused_linear_cross_entropy
from liger_kernel.triton import apply_liger_triton_cache_manager
from small import DEVICE, recording
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing import assert_close
from transformers import GraniteConfig, GraniteForCausalLM, LlamaConfig, LlamaForCausalLM
from triton.runtime.cache import get_cache_manager

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = torch.arange(4, 16, device=DEVICE).view(2, 6)


def with_gradients(loss, model):
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def a_wrapper_of_the_fused_loss_is_called_while_it_is_there():
    model = GraniteForCausalLM(GraniteConfig(**SIZES, logits_scaling=0.1)).to(DEVICE)
    exact, original = copy.deepcopy(model).cpu().double(), functional.liger_fused_linear_cross_entropy
    unset = dict.fromkeys(("rope", "cross_entropy", "rms_norm", "swiglu"))
    apply_liger_kernel_to_granite(**unset, fused_linear_cross_entropy=True, model=model)

    def scaled(*arguments, **named):
        return original(*arguments, **named, use_token_scaling=True)

    each = F.cross_entropy(exact(TOKENS.cpu()).logits[:, :-1].mT, TOKENS[:, 1:].cpu(), reduction="none")
    want = with_gradients((each * (-each.detach()).exp()).sum() / 7, exact)
    with mock.patch.object(functional, "liger_fused_linear_cross_entropy", scaled):
        with recording() as launched:
            output = model(TOKENS, labels=TOKENS, num_items_in_batch=7, return_token_accuracy=True)
        assert set(launched) == {"token_kernel"} and output.token_accuracy is not None
        assert_close(with_gradients(output.loss, model), want, check_dtype=False, check_device=False)
        with model.lm_head.register_forward_hook(lambda *_: None), pytest.warns(match="wrapper .* is not called"):
            model(TOKENS, labels=TOKENS)
    assert_close(model(TOKENS, labels=TOKENS).loss.item(), each.mean().item(), rtol=1e-5, atol=0)


def a_forward_that_is_assigned_to_a_class_fuses_its_loss():
    model = LlamaForCausalLM(LlamaConfig(**SIZES)).to(DEVICE)
    want, logits = with_gradients(model(TOKENS, labels=TOKENS).loss, model), model(TOKENS).logits
    with mock.patch.object(LlamaForCausalLM, "forward", llama.lce_forward), recording() as launched:
        output = model(TOKENS, labels=TOKENS)
        assert output.logits is None and "token_kernel" in launched
        assert_close(with_gradients(output.loss, model), want)
        assert_close(model(TOKENS).logits, logits)
    hidden, weight = model.model(TOKENS).last_hidden_state, model.lm_head.weight
    assert_close(llama.lce_maybe_trainable_lm_head(model, hidden, 16, TOKENS, None), want[0])
    assert_close(fixed_fused_linear_cross_entropy(hidden[:, :-1], weight, TOKENS[:, 1:], 5), 2 * want[0])


def a_redirected_call_has_the_whole_weight():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, backend="gloo")
    linear = torch.nn.Linear(3, 2)
    x, weight = torch.randn(3), linear.weight.detach().clone()
    wrapper, calls = FullyShardedDataParallel(linear, device_id=torch.device("cpu")), []
    wrapper.register_forward_pre_hook(lambda *_: calls.append("wrapper"))
    assert_close(_FSDPForwardRedirection()(wrapper, lambda x: 2 * linear.weight @ x, x), 2 * weight @ x)
    assert calls == ["wrapper"] and "forward" not in vars(linear)
    dist.destroy_process_group()


def the_small_helpers():
    assert [utils.calculate_settings(n) for n in (100, 1025, 8192)] == [(128, 4), (2048, 8), (8192, 16)]
    with pytest.raises(RuntimeError, match="at most 65536"):
        utils.calculate_settings(65537)
    assert utils.compare_version("torch", operator.ge, "2.7") and not utils.compare_version("absent", operator.ge, "0")
    assert utils.ensure_contiguous(lambda ctx, x, y: x.is_contiguous() and y.is_contiguous())(
        None, TOKENS.T, y=TOKENS.T
    )
    for start in ("", "Moe", "Gemma3", "Glm4vMoe", "Qwen2VL", "Qwen3_5Moe"):
        cls = getattr(output_classes, f"Liger{start}CausalLMOutputWithPast")
        output = pickle.loads(pickle.dumps(cls(logits=TOKENS, token_accuracy=0.5)))
        assert type(output) is cls and list(output) == ["logits", "token_accuracy"]
    modeling = mock.Mock()
    apply_liger_llama4_rope_full(modeling)
    assert modeling.vision_apply_rotary_emb is functional.liger_llama4_vision_rotary_pos_emb
    with mock.patch("builtins.print") as printed:
        env_report.print_env_report()
    printed.assert_any_call("liger-kernel", "0.8.7+compat")
    with mock.patch.dict("os.environ", TRITON_CACHE_DIR="triton"):
        apply_liger_triton_cache_manager()
        assert get_cache_manager("ab").put("text", "name.txt").endswith("name.txt")


a_wrapper_of_the_fused_loss_is_called_while_it_is_there()
a_forward_that_is_assigned_to_a_class_fuses_its_loss()
a_redirected_call_has_the_whole_weight()
the_small_helpers()
