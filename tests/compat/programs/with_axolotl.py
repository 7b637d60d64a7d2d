"""Axolotl trains with its Liger plugin to the plain run's figures, and its wrapper of the fused loss takes effect."""

import importlib
import json
import os
from pathlib import Path

os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"

CONFIG = {
    "base_model": "model",
    "datasets": [{"path": "train.jsonl", "type": "completion"}],
    "test_datasets": [{"path": "held_out.jsonl", "type": "completion", "split": "train"}],
    "dataset_num_proc": 1,
    "dataset_prepared_path": "prepared",
    "dataloader_num_workers": 0,
    "sequence_len": 16,
    "max_steps": 3,
    "eval_steps": 3,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "optimizer": "sgd",
    "learning_rate": 0.5,
    "lr_scheduler": "constant",
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "bf16": False,
    "fp16": False,
    "seed": 0,
    "save_strategy": "no",
    "output_dir": "out",
}
#: `liger_cross_entropy` is left unset, so the plugin passes None for it.
LIGER = {
    "plugins": ["axolotl.integrations.liger.LigerPlugin"],
    "liger_rope": True,
    "liger_rms_norm": True,
    "liger_glu_activation": True,
    "liger_fused_linear_cross_entropy": True,
}


#: The rest of Axolotl that builds on Liger.
MODULES = (
    "integrations.kd.kernels.liger integrations.liger.models.base kernels.gemma4_fused_rope kernels.rms_norm_gated"
)


def main():
    """`datasets` spawns processes that import this file, which is why all is imported and done in here."""
    import torch
    import torch.nn.functional as F
    import yaml
    from axolotl.cli.config import load_cfg
    from axolotl.common.datasets import load_datasets
    from axolotl.train import train
    from small import DEVICE, compare, figures, save_model, sentences

    from liger_kernels.patching import stop_patching_new_models

    def run(more):
        stop_patching_new_models()
        Path("config.yml").write_text(yaml.safe_dump(CONFIG | more))
        config = load_cfg("config.yml")
        model, _, trainer = train(cfg=config, dataset_meta=load_datasets(cfg=config))
        return model, trainer.state.log_history

    save_model()
    for name, count in (("train", 12), ("held_out", 4)):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in sentences(count)))
    compare(lambda ours: figures(run(LIGER if ours else {})[1]))

    model, history = run(LIGER | {"liger_use_token_scaling": True, "max_steps": 1})
    (loss,) = (float(entry["loss"]) for entry in history if "loss" in entry)
    assert loss < 1 / torch.e, "no more than this is -p log p"
    tokens = torch.arange(4, 16, device=DEVICE).view(2, 6)
    each = F.cross_entropy(model.eval()(tokens).logits[:, :-1].mT.double(), tokens[:, 1:], reduction="none")
    torch.testing.assert_close(
        model.train()(input_ids=tokens, labels=tokens).loss, (each * (-each).exp()).mean().float()
    )

    for module in MODULES.split():
        importlib.import_module(f"axolotl.{module}")


if __name__ == "__main__":
    main()
