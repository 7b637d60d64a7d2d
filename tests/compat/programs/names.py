"""compat's paths import in every way, what is absent says so, and the trainers' version checks pass."""

import fnmatch
import importlib
import importlib.util
import pickle
import sys
from importlib.metadata import version

import liger_kernel
import pytest
from packaging.requirements import Requirement

assert "torch" not in sys.modules, "a probe for the package should cost nothing"
assert version("liger-kernel") == version("liger_kernel") == liger_kernel.__version__
for wanted in (">=0.3.0", ">=0.6.3", ">=0.8.2", "==0.8.7"):
    assert version("liger-kernel") in Requirement(f"liger-kernel{wanted}").specifier

from liger_kernel import _names, ops, transformers, utils  # noqa: E402

from liger_kernels import nn, patching  # noqa: E402

reached = set()
for source, table in _names.OFFERED.items():
    if source == "liger_kernel._orpo":  # it needs TRL, and with_orpo.py imports it
        continue
    for path, patterns in table.items():
        assert importlib.util.find_spec(f"liger_kernel.{path}")
        module = importlib.import_module(f"liger_kernel.{path}")
        ours = importlib.import_module(source)
        names = {name for pattern in patterns.split() for name in fnmatch.filter(dir(ours), pattern)}
        assert {name for name in names if name[0] != "_"} <= set(module.__all__), path
        names |= {name for name in patterns.split() if not {"*", "?"} & set(name)}
        for name in names:
            assert getattr(module, name) is getattr(ours, name), (path, name)
        reached |= names
public = {*nn.__all__, *nn.chunked_loss.__all__, *(name for name in dir(patching) if "liger_kernel" in name)}
assert public - reached == {"chunked_loss"}, "a name has no path"

assert ops.LigerFusedLinearScaledCrossEntropyFunction is nn.LigerFusedLinearScaledCrossEntropyFunction
assert ops.GrpoLossFunction is nn.GrpoLossFunction
assert transformers._apply_liger_kernel_to_instance is patching._apply_liger_kernel_to_instance
assert transformers.model.loss_utils.LigerForCausalLMLoss is nn.LigerForCausalLMLoss
everything = {}
exec("from liger_kernel.transformers import *", everything)
assert {"LigerRMSNorm", "apply_liger_kernel_to_llama"} <= everything.keys() & set(dir(transformers))
families = {getattr(transformers, name) for name in dir(transformers) if name.startswith("apply_liger_kernel_to_")}
assert families == set(transformers.monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN.values()), "Megatron is no family"
assert pickle.loads(b"cliger_kernel.transformers.rms_norm\nLigerRMSNorm\n.") is nn.LigerRMSNorm

for statement in (
    "from liger_kernel.transformers import apply_liger_kernel_to_nothing",
    "from liger_kernel.ops.fused_moe_kernels import anything",
    "from liger_kernel import set_backend",
    "from liger_kernel.transformers.moe import LigerExpertParallelFusedMoe",
    "from liger_kernel.ops.configure import configure",
):
    with pytest.raises(ImportError, match="is not offered"):
        exec(statement)
assert not hasattr(transformers, "apply_liger_kernel_to_nothing")
assert importlib.util.find_spec("liger_kernel.nothing") is None

import torch  # noqa: E402

kind = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
assert (utils.infer_device(), utils.is_npu_available()) == (kind, kind == "npu")
assert utils.infer_device_arch() == utils.infer_device_arch()
assert utils.infer_device_arch.cache_info().misses == 1
assert utils.infer_comm_backend() == torch.distributed.Backend.default_device_backend_map[kind]
assert utils.transformers_version_dispatch("5.0", min, max, (1, 2), (3, 4)) == 4
assert utils.transformers_version_dispatch("99.0", min, max, (1, 2), (3, 4)) == 1
assert utils.is_peft_available() == importlib.import_module("transformers.utils").is_peft_available()
if kind == "cpu":
    with pytest.raises(RuntimeError, match="no accelerator"):
        utils.get_total_gpu_memory()
else:
    assert 1 <= utils.get_total_gpu_memory() < 1024
