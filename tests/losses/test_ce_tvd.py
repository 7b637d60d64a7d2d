"""Cross entropy with total variation, beyond its spec."""

import pytest
import torch
import torch.nn.functional as F

from liger_kernels.nn import LigerFusedCETVDFunction, LigerFusedCETVDLoss

from ..oracle import DTYPES, check, randn


def plain(student, teacher, target, ignore_index=-100):
    student, teacher = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (student, teacher))
    distances = (student.softmax(-1) - teacher.softmax(-1)).abs().sum(-1) / 2
    losses = F.cross_entropy(student, target, ignore_index=ignore_index, reduction="none")
    return losses, distances * (target != ignore_index)


def pair(device, dtype=torch.float32, vocabulary=300):
    student, teacher = (randn(4, vocabulary, dtype=dtype, device=device, grad=grad) for grad in (True, False))
    return student, teacher, torch.tensor([0, 7, vocabulary - 1, 5], device=device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_losses_and_the_gradient(device, dtype, tiling):
    check(LigerFusedCETVDLoss(ignore_index=7), lambda *inputs: plain(*inputs, 7), *pair(device, dtype))


def test_words_that_either_model_rules_out(device):
    student, teacher, target = pair(device)
    student.data[:, 10:30], teacher[:, 20:40], teacher[0, 0] = -torch.inf, -torch.inf, -torch.inf
    check(LigerFusedCETVDLoss(), plain, student, teacher, target)


def test_a_student_that_equals_its_teacher_stays(device):
    student, _, target = pair(device)
    _, distances = LigerFusedCETVDFunction.apply(student, student, target)
    distances.sum().backward()
    assert not distances.any() and not student.grad.any()


def test_a_certain_label_keeps_its_gradient(device):
    student = torch.tensor([[18.0, 0, 0, 0]], device=device, requires_grad=True)
    losses, _ = LigerFusedCETVDLoss()(student, torch.zeros_like(student), torch.tensor([0], device=device))
    losses.backward()
    exact = student.detach().cpu().double().softmax(-1) - torch.eye(4)[:1]
    torch.testing.assert_close(student.grad.cpu().double(), exact, rtol=1e-4, atol=0)


def test_an_ignored_token_is_not_read(device):
    student, teacher, target = pair(device)
    student.data[1], teacher[1], target[1] = torch.nan, torch.nan, -100
    losses = torch.stack(LigerFusedCETVDLoss()(student, teacher, target))
    losses.sum().backward()
    assert not losses[:, 1].any() and not student.grad[1].any() and student.grad.isfinite().all()


def test_fp64_takes_the_reference():
    check(LigerFusedCETVDLoss(ignore_index=7), lambda *a: plain(*a, 7), *pair("cpu", torch.float64), kernels=False)


def test_bad_input_is_named():
    student, teacher, target = pair("cpu")
    for name, inputs in (
        ("teacher_logits", (student, teacher[:, 1:], target)),
        ("teacher_logits", (student, None, target)),
        ("student_logits", (student[None], teacher[None], target)),
        ("target", (student, teacher, target[1:])),
        ("target", (student, teacher, target + 1)),
    ):
        with pytest.raises((TypeError, ValueError), match=name):
            LigerFusedCETVDLoss()(*inputs)
