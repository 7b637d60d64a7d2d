"""ms-swift trains with `use_liger_kernel` to the plain run's figures, and wraps our `LigerForCausalLMLoss`."""

import json
from pathlib import Path

from liger_kernel.transformers.model import loss_utils
from small import SCHEDULE, compare, figures, save_model, sentences
from swift import SftArguments, sft_main

save_model()
for name, count in (("train", 12), ("held_out", 4)):
    rows = (json.dumps({"query": "w9", "response": text}) for text in sentences(count))
    Path(f"{name}.jsonl").write_text("\n".join(rows))


def sft(ours):
    data = {"dataset": ["train.jsonl"], "val_dataset": ["held_out.jsonl"], "template": "default"}
    task = {"model": "model", "model_type": "llama", "tuner_type": "full", "torch_dtype": "float32", "fp16": False}
    quiet = {"check_model": False, "dataloader_num_workers": 0, "report_to": ["none"]}
    return figures(sft_main(SftArguments(**SCHEDULE | data | task | quiet, use_liger_kernel=ours))["log_history"])


compare(sft)
assert loss_utils.LigerForCausalLMLoss.__module__.startswith("swift."), "swift only warns if it cannot wrap it"
