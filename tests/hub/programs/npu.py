"""With a stand-in for torch_npu, `kernels` picks Ascend's variant and the layers swap. No kernel runs."""

from pathlib import Path

import kernels
from kernels import LayerRepository, Mode, get_kernel, kernelize, use_kernel_mapping
from stand_in import stand_in_for_an_npu
from transformers import AutoModelForCausalLM
from watch import assert_swaps_in_both_modes, save_small_llama

REPO_ID = "kernels-community/liger_kernels"

save_small_llama("model")
model = AutoModelForCausalLM.from_pretrained("model", use_kernels=False)

stand_in_for_an_npu()
package = get_kernel(REPO_ID, version=1)
variant = "torch-npu" if kernels.__version__.startswith("0.16.") else "torch-cann"
assert Path(package.__file__).parent.name == variant, package.__file__
assert package.__name__.startswith("_liger_kernels_cann_")

norm = model.model.norm
repository = LayerRepository(repo_id=REPO_ID, layer_name="LigerRMSNorm", revision="v1")
for mode in (Mode.INFERENCE, Mode.TRAINING):
    vars(norm).pop("forward", None)
    with use_kernel_mapping({"RMSNorm": {"npu": {mode: repository}}}, inherit_mapping=False):
        kernelize(norm, mode=mode, device="npu", use_fallback=False)
    assert norm.forward.__func__ is package.layers.LigerRMSNorm.forward

package.register_layers(hooks_only=True)
assert_swaps_in_both_modes(model, package, "npu")
