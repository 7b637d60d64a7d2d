"""The node that hands over gradients which a fused loss has computed in its forward call."""

import pytest
import torch

from liger_kernels.ops._shared.precomputed import with_precomputed_grads

from ..oracle import randn


@pytest.fixture
def parts(device):
    x, weight = randn(3, 5, device=device), randn(7, 5, device=device)
    gradients = [torch.randn_like(x), torch.randn_like(weight)]
    loss = with_precomputed_grads(x.new_ones(()), (x, weight, None), (*gradients, None))
    return x, weight, loss, [d.clone() for d in gradients]


def test_a_parameter_takes_its_gradient_without_a_copy(parts):
    _, weight, loss, gradients = parts
    address = loss.grad_fn.state.grads[1].data_ptr()
    (3 * loss).backward()
    assert weight.grad.data_ptr() == address
    assert torch.equal(weight.grad, 3 * gradients[1])


def test_a_second_backward_needs_the_graph_retained(parts):
    x, _, loss, gradients = parts
    (2 * loss).backward(retain_graph=True)
    (2 * loss).backward()
    assert torch.equal(x.grad, 4 * gradients[0])
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_the_loss_may_be_changed_in_place(parts):
    x, _, loss, gradients = parts
    loss /= 4
    loss.backward()
    assert torch.equal(x.grad, gradients[0] / 4)
