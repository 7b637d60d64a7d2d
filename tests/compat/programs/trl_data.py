"""What TRL's trainers learn from."""

from datasets import Dataset
from small import sentences

#: Many tokens end a completion, so that their lengths differ.
SHORT_COMPLETIONS = {"max_completion_length": 5, "generation_kwargs": {"eos_token_id": [2, *range(200, 256)]}}
REWARDS = "rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected"


def rows(count, *columns):
    texts = sentences(count)
    data = {
        "prompt": [f"w{20 + i} w{40 + i}" + " w9" * (i % 3) for i in range(count)],
        "chosen": [f" {text}" for text in texts],
        "rejected": [" " + text.replace("w", "w1") for text in reversed(texts)],
        "label": [i % 2 == 0 for i in range(count)],
    }
    data["completion"] = [data["chosen" if label else "rejected"][i] for i, label in enumerate(data["label"])]
    return Dataset.from_dict({name: data[name] for name in ("prompt", *columns)})


def evenness(completion_ids, **_):
    return [sum(token % 2 + token / 256 for token in ids) for ids in completion_ids]
