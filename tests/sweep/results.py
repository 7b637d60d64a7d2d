"""What the sweep finds for a model type, and the file that keeps it."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import NamedTuple

CAUSAL, IMAGE_TEXT = "causal", "image-text"
RIGHT, WRONG, CRASHED = "right", "wrong", "crashed"
NOT_SHRUNK, CANNOT_TRAIN = "not shrunk", "plain model does not train on the sweep's batch"
#: Its key in `Result.ran`.
WITH_LORA = "with LoRA"


class Options(NamedTuple):
    formulas: bool = False  #: whether ops on the CPU take PyTorch's formulas instead of interpreted kernels
    lora: bool = False


@dataclass
class Result:
    model_type: str
    kind: str
    verdict: str
    detail: str = ""  #: of any other verdict than RIGHT
    has_image: bool = False
    #: The names in `last_step` of what ran, under the kind of patch (`Swap.saved_as`) of the module that it ran in.
    ran: dict[str, list[str]] = field(default_factory=dict)
    why_loss_stays: str = ""
    is_deferred: bool = False  #: whether the loss was also fused as `use_kernels=True` patches
    steps: list[str] = field(default_factory=list)  #: those that were compared
    setting: str = ""  #: the release of transformers and the device
    broke_device: bool = False  #: as a failed assertion on a GPU does, for the rest of the process


def append(path, result):
    with path.open("a") as file:
        file.write(json.dumps(dataclasses.asdict(result)) + "\n")


def read(path):
    """By model type and kind, the last result. A line that was cut short is left out."""
    lines = path.read_text().splitlines() if path.exists() else []
    results = []
    for line in lines:
        try:
            results.append(Result(**json.loads(line)))
        except json.JSONDecodeError:
            continue
    return {(result.model_type, result.kind): result for result in results}
