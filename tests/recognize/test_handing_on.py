"""A model between the backbone and the head."""

import pytest
from transformers import LlavaModel
from transformers.modeling_outputs import BaseModelOutput

from liger_kernels._recognize.handing_on import hands_on


def rebuilds(self, x):
    outputs = self.language_model(x)
    return BaseModelOutput(last_hidden_state=outputs[0], attentions=outputs.attentions)


def pools(self, x):
    outputs = self.language_model(x)
    hidden = outputs.last_hidden_state
    return BaseModelOutput(last_hidden_state=hidden - hidden.mean(1, keepdim=True))


def replaces(self, x):
    outputs = self.language_model(x)
    outputs.last_hidden_state = x
    return outputs


def twice(self, x):
    return self.language_model(x) if x is None else self.language_model(2 * x)


@pytest.mark.parametrize("forward", [LlavaModel.forward, rebuilds, pools, replaces, twice])
def test_hands_on(forward):
    assert hands_on(forward, "language_model") == (forward in (LlavaModel.forward, rebuilds))
