"""One step of `Trainer(use_liger_kernel=True)` on the SmolLM2 in argv gives the plain model's loss and gradients."""

import sys

import torch
from small import DEVICE
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests import smollm2
from tests.oracle import recording
from tests.patching.models import assert_same_gradients

directory = sys.argv[1]
inputs = smollm2.batch(directory, DEVICE)
plain_loss, plain_gradients = smollm2.exact_step(smollm2.load(directory, DEVICE, use_kernels=False), inputs)
gradients = {}


class KeepGradients(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        gradients.update(smollm2.gradients_of(model))


arguments = TrainingArguments(
    "out",
    use_liger_kernel=True,
    max_steps=1,
    optim="sgd",
    max_grad_norm=0.0,
    save_strategy="no",
    use_cpu=DEVICE.type == "cpu",
)
model = smollm2.load(directory, DEVICE, use_kernels=False)
rows = [{name: tensor[0].tolist() for name, tensor in inputs.items()}]
with recording() as launches:
    loss = Trainer(model, arguments, train_dataset=rows, callbacks=[KeepGradients()]).train().training_loss

smollm2.assert_every_kernel_ran(launches)
torch.testing.assert_close(loss, plain_loss, rtol=1e-5, atol=0)
assert_same_gradients(gradients, plain_gradients)
