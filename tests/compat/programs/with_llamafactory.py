"""LLaMA-Factory trains with `enable_liger_kernel`, and its stages that read the logits get them."""

import json
import sys
from pathlib import Path
from types import ModuleType

from llamafactory.hparams import FinetuningArguments, ModelArguments
from llamafactory.model import load_model
from small import SCHEDULE, compare, figures, logits_and_gradients, save_model, sentences

from liger_kernels.patching import stop_patching_new_models

# Its data package imports torchaudio, which must be built for the installed torch, and which text never calls.
sys.modules["torchaudio"] = ModuleType("torchaudio")
from llamafactory.train.tuner import run_exp  # noqa: E402

del sys.modules["torchaudio"]
tokenizer = save_model()
Path("rows.json").write_text(json.dumps([{"instruction": "w9", "input": "", "output": text} for text in sentences(16)]))
Path("dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))


def sft(ours):
    data = {"dataset": "rows", "dataset_dir": ".", "val_size": 4, "template": "empty"}
    task = {"model_name_or_path": "model", "stage": "sft", "finetuning_type": "full", "do_train": True}
    run_exp(SCHEDULE | data | task | {"enable_liger_kernel": ours, "output_dir": f"out-{ours}"})
    return figures(json.loads(Path(f"out-{ours}/trainer_state.json").read_text())["log_history"])


def dpo_model(ours):
    model = ModelArguments(model_name_or_path="model", enable_liger_kernel=ours)
    return logits_and_gradients(
        load_model(tokenizer, model, FinetuningArguments(stage="dpo", finetuning_type="full"), True)
    )


compare(sft)
stop_patching_new_models()
compare(dpo_model)
