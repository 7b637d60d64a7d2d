"""Checks for each rank: the losses on a sharded vocabulary, against the whole one in fp64."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import liger_kernels as lk
from benchmarks.traffic import Traffic
from liger_kernels.nn import chunked_loss

from ..losses import test_score_centering
from ..oracle import assert_accurate, recording

WIDTH, WORDS = 8, 37
SMALL = {"max_bytes": 800}  # two or three tokens a chunk


class ByHand:
    """Plain tensors and a process group. Rows from `WORDS` on are padding, which is full of NaN."""

    def __init__(self, sizes, *, tells_sizes=True):
        self.sizes, rank = sizes, dist.get_rank()
        self.own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
        self.shards = lk.VocabShards(dist.group.WORLD, sizes if tells_sizes else None, WORDS)

    def part(self, whole, axis=0, padding=torch.nan):
        padded = F.pad(whole.detach().movedim(axis, -1), (0, sum(self.sizes) - WORDS), value=padding)
        return padded[..., self.own].movedim(-1, axis).contiguous().requires_grad_(whole.requires_grad)

    def comparable(self, own_grad, whole_grads, axis):
        return own_grad, *(self.part(grad, axis, padding=0) for grad in whole_grads)


class AsDTensor:
    shards = None

    def __init__(self, device):
        self.mesh = init_device_mesh(device, (dist.get_world_size(),))

    def part(self, whole, axis=0):
        return distribute_tensor(whole.detach(), self.mesh, [Shard(axis)]).requires_grad_(whole.requires_grad)

    def comparable(self, own_grad, whole_grads, axis):
        assert own_grad.placements == (Shard(axis),)
        return own_grad.full_tensor(), *whole_grads


def layouts(device):
    """torch's uneven shards, Megatron's padded ones, and any sizes with a rank that has nothing but padding."""
    world = dist.get_world_size()
    wild = {1: [WORDS + 2], 2: [WORDS + 1, 3], 4: [1, 0, WORDS, 2]}[world]
    return AsDTensor(device), ByHand([40 // world] * world, tells_sizes=False), ByHand(wild)


def tensors(device, tokens=(7,), dtype=torch.float32):
    """The same on every rank. The labels lie in the first and the last shard too, and some are ignored."""
    shapes = (*tokens, WIDTH), (WORDS, WIDTH), (WORDS,)
    leaves = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    labels = torch.randint(WORDS, tokens)
    labels.view(-1)[:4] = torch.tensor([0, -100, WORDS - 1, -100])
    return *leaves, labels.to(device)


def flat(result):
    if isinstance(result, lk.CrossEntropyOutput):
        result = tuple(vars(result).values())
    return [t for part in result for t in flat(part)] if isinstance(result, tuple) else [result] * (result is not None)


def differentiated(outputs, leaves):
    generator = torch.Generator().manual_seed(1)
    terms = [(y * torch.randn(y.shape, generator=generator).to(y.device)).sum() for y in outputs if y.requires_grad]
    return torch.autograd.grad(sum(terms), leaves)


def compare(layout, ours, plain, leaves, axes=(None, 0, 0), slack=0.0):
    """`ours(*leaves, shards)` on leaves that are sharded along `axes`, beside `plain(*leaves)` on whole ones."""
    dtype = leaves[0].dtype
    own = [leaf if axis is None else layout.part(leaf, axis) for leaf, axis in zip(leaves, axes, strict=True)]
    doubles = [leaf.detach().double().requires_grad_(leaf.requires_grad) for leaf in leaves]
    wanted = [i for i, leaf in enumerate(leaves) if leaf.requires_grad]
    with recording() as launches:
        got = flat(ours(*own, layout.shards))
        got_grads = differentiated(got, [own[i] for i in wanted])
    ran = torch.tensor(launches.count("token_kernel"), device=leaves[0].device)
    dist.all_reduce(ran)  # a rank without words launches nothing
    assert bool(ran) == (dtype != torch.float64)
    eager, exact = flat(plain(*leaves)), flat(plain(*doubles))
    results = list(zip(got, eager, exact, strict=True))
    grads = (differentiated(ys, [xs[i] for i in wanted]) for ys, xs in ((eager, leaves), (exact, doubles)))
    for i, grad, *whole in zip(wanted, got_grads, *grads, strict=True):
        results.append((grad, *whole) if axes[i] is None else layout.comparable(grad, whole, axes[i]))
    for i, (a, b, c) in enumerate(results):
        assert type(a) is torch.Tensor
        if not a.is_floating_point():
            assert torch.equal(a, b), i
        else:  # a shard may hold a few small numbers, so an error is judged beside the whole tensor's size
            eps = max(torch.finfo(dtype).eps, torch.finfo(a.dtype).eps)
            if a.numel() and (a.double() - c).abs().max() > 4 * eps:
                assert_accurate(a, b, c, f"result {i} of {layout.shards}", precision=max(eps, slack))


def plain_loss(logits, labels, softcap=None, lse_square_scale=0.0, **options):
    z = logits if logits.dtype == torch.float64 else logits.float()
    z = softcap * torch.tanh(z / softcap) if softcap else z
    weight, live = options.pop("ce_weight", None), labels != -100
    loss = F.cross_entropy(z, labels, None if weight is None else weight.to(z), **options)
    squares = lse_square_scale * z.logsumexp(-1).square() * live
    reduced = {"none": squares, "sum": squares.sum(), "mean": squares.sum() / live.sum()}
    return loss + reduced[options.get("reduction", "mean")]


def loss_options(device):
    everything = {"label_smoothing": 0.1, "softcap": 3.0, "lse_square_scale": 0.01}
    return {}, everything | {"ce_weight": torch.rand(WORDS).to(device)}, everything | {"reduction": "none"}


def _fused_loss(layout, leaves, labels, options, **memory):
    def ours(x, w, b, shards):
        return lk.liger_fused_linear_cross_entropy(x, w, labels, b, **options, **memory, shards=shards)

    compare(layout, ours, lambda x, w, b: plain_loss(F.linear(x, w, b), labels, **options), leaves)


def fused_loss(device):
    for layout, options in itertools.product(layouts(device), loss_options(device)):
        *leaves, labels = tensors(device)
        _fused_loss(layout, leaves, labels, options, **SMALL)


def other_dtypes(device):
    """fp16 waits for the backward, and fp64 takes PyTorch's formula."""
    for layout, dtype in itertools.product(layouts(device)[::2], (torch.bfloat16, torch.float16, torch.float64)):
        *leaves, labels = tensors(device, dtype=dtype)
        _fused_loss(layout, leaves, labels, loss_options(device)[1], skip_ignored=False, max_bytes=4000)


def frozen_parts(device):
    for frozen in ((0,), (1, 2)):
        *leaves, labels = tensors(device)
        _fused_loss(layouts(device)[2], [t.requires_grad_(i not in frozen) for i, t in enumerate(leaves)], labels, {})


def metrics_and_token_scaling(device):
    *leaves, labels = tensors(device)
    labels[4:] = F.linear(*leaves).argmax(-1)[4:]
    live = labels != -100

    def ours(x, w, b, shards):
        asked = {"return_token_accuracy": True, "return_predicted_tokens": True, "use_token_scaling": True}
        return lk.LigerFusedLinearCrossEntropyLoss(reduction="sum", **asked, shards=shards)(w, x, labels, b)

    def plain(x, w, b):
        losses, best = F.cross_entropy(F.linear(x, w, b), labels, reduction="none"), F.linear(x, w, b).argmax(-1)
        return (
            (losses * (-losses.detach()).exp()).sum(),
            (best == labels).sum().to(x) / live.sum(),
            best.where(live, -1),
        )

    for layout in layouts(device):
        compare(layout, ours, plain, leaves)


def loss_of_logits(device):
    *leaves, labels = tensors(device)
    for layout, options in itertools.product(layouts(device), loss_options(device)):

        def ours(logits, shards, options=options):
            named = {name.removeprefix("ce_"): value for name, value in options.items()}
            return lk.LigerCrossEntropyLoss(**named, shards=shards)(logits, labels)

        logits = F.linear(*leaves).detach().requires_grad_()
        compare(layout, ours, lambda z, options=options: plain_loss(z, labels, **options), [logits], axes=[1])


def extreme_logits(device):
    """A label that is all but certain, a whole shard at -inf, huge logits, and a tie between the shards."""
    logits, labels = torch.zeros(4, WORDS, device=device), torch.tensor([WORDS - 1, 0, 3, 1], device=device)
    logits[0, -1], logits[1, 2:], logits[2], logits[3, [2, -1]] = 25, -torch.inf, 1e4 * torch.randn(WORDS).to(device), 4
    exact = logits.double().requires_grad_()
    want = F.cross_entropy(exact, labels, reduction="none")
    want.sum().backward()
    for layout in layouts(device):
        own = layout.part(logits.requires_grad_(), 1)
        got = lk.liger_cross_entropy(own, labels, reduction="none", return_predicted_tokens=True, shards=layout.shards)
        got.loss.sum().backward()
        torch.testing.assert_close(got.loss.double(), want, rtol=1e-5, atol=0)
        grad, exact_grad = layout.comparable(own.grad, [exact.grad], 1)
        torch.testing.assert_close(grad.double(), exact_grad, rtol=1e-4, atol=1e-30)
        assert torch.equal(got.predicted_tokens, logits.argmax(-1))


def log_probs(device):
    scored, support = (torch.randint(WORDS, (2, 3, k)).to(device) for k in (2, 4))
    shaping = {"temperature": 0.7, "softcap": 4.0, "return_entropy": True, "return_argmax": True}
    details = {"return_mean_logits": True, "return_log_sum_sq_probs": True, "score_ids": scored}
    cases = [(torch.float32, {}), (torch.float32, details | {"support_ids": support}), (torch.float64, details)]
    for layout, (dtype, more) in itertools.product(layouts(device), cases):
        *leaves, labels = tensors(device, (2, 3), dtype)

        def ours(x, w, b, shards, labels=labels, more=more):
            return lk.linear_log_probs(x, w, labels, b, **shaping, **more, **SMALL, shards=shards)

        def plain(x, w, b, labels=labels, more=more):
            z, live, at = 4 * torch.tanh(F.linear(x, w, b) / 4) / 0.7, labels != -100, labels.clamp(min=0)[..., None]
            log_p = normalised = z.log_softmax(-1)
            if "support_ids" in more:
                is_member = torch.zeros_like(z).scatter(-1, torch.cat((support, at), -1), 1) > 0
                normalised = z - z.where(is_member, -torch.inf).logsumexp(-1, keepdim=True)
            usual = normalised.gather(-1, at)[..., 0], z.logsumexp(-1), -(log_p.exp() * log_p).sum(-1)
            results = *(t * live for t in usual), z.argmax(-1).where(live, -1)
            squares, scores = (2 * log_p.detach()).logsumexp(-1), normalised.gather(-1, scored)
            return (*results, z.mean(-1) * live, squares * live, scores * live[..., None]) if more else results

        compare(layout, ours, plain, leaves)


def post_training(device):
    """The oracle is each loss on the whole head in fp64, which tests/losses holds to the papers' formulas."""
    x, w, b, labels = tensors(device, (4, 3))
    labels[1, 1] = 5
    ref_x, ref_w = x.detach() + 0.1, w.detach() * 0.9
    ids, mask, signs = labels.clamp(min=0), labels != -100, torch.tensor([1.0, -1.0, -0.5, 2.0], device=device)
    old = -3 - torch.rand(4, 3).to(device)

    def dpo(x, w, b, ref_w, shards=None):
        loss = chunked_loss.LigerFusedLinearDPOLoss(compute_nll_loss=True, **SMALL, shards=shards)
        return loss(w, x, labels, b, ref_x.to(x), ref_w)

    def orpo(x, w, b, _, shards=None):
        return chunked_loss.LigerFusedLinearORPOLoss(shards=shards)(w, x, labels, b, nll_target=ids.flip(1))

    def kto(x, w, b, ref_w, shards=None):
        loss = chunked_loss.LigerFusedLinearKTOLoss(use_ref_model=True, shards=shards)
        return loss(x, w, labels, b, signs > 0, ref_x.to(x), ref_w)

    def grpo(x, w, b, ref_w, shards=None):
        loss = chunked_loss.LigerFusedLinearGRPOLoss(importance_sampling_level="sequence", **SMALL, shards=shards)
        return loss(x, w, ids, mask, signs, b, None, old, ref_x.to(x), ref_w)

    by_torch, padded, wild = layouts(device)
    for layout, loss in ((by_torch, dpo), (wild, dpo), (padded, orpo), (by_torch, kto), (by_torch, grpo), (wild, grpo)):
        compare(layout, loss, loss, [x, w, b, ref_w], axes=(None, 0, 0, 0), slack=2e-6)


def other_post_training(device):
    x, w, b, labels = tensors(device, (4, 3))
    for kind in (chunked_loss.LigerFusedLinearCPOLoss, chunked_loss.LigerFusedLinearSimPOLoss):

        def loss(x, w, b, shards=None, kind=kind):
            return kind(shards=shards)(w, x, labels, b)

        compare(layouts(device)[1], loss, loss, [x, w, b], slack=2e-6)


def count_of_grpo_s_tokens(device):
    """Each rank that shares the head counts them. On the policy that sampled them, a token's loss is -advantage."""
    layout, (x, w, _, labels) = layouts(device)[1], tensors(device, (2, 3))
    mask, advantages = labels != -100, torch.tensor([1.0, -3.0], device=device)
    loss = chunked_loss.LigerFusedLinearGRPOLoss(beta=0.0, loss_type="dapo", shards=layout.shards)
    for count in (None, mask.sum() * dist.get_world_size()):
        got, _ = loss(x, layout.part(w), labels.clamp(min=0), mask, advantages, num_items_in_batch=count)
        torch.testing.assert_close(got, -(advantages[:, None] * mask).sum() / mask.sum())


def score_centering_gathers_the_head(device):
    """As under FSDP2, each rank has other tokens, and the head's gradient is the mean of the ranks'."""
    batches = [test_score_centering.batch(device) for _ in range(dist.get_world_size())]
    layout, first, own = AsDTensor(device), batches[0], batches[dist.get_rank()]
    head = {"weight": first.weight, "bias": first.bias}
    exact, shards = ({name: make(t) for name, t in head.items()} for make in (torch.Tensor.double, layout.part))
    wide = [each._replace(x=each.x.double(), top_log_q=each.top_log_q.double(), **exact) for each in batches]
    wants = [test_score_centering.plain(*each)[0] for each in wide]
    got, _ = lk.nn.fused_linear_score_centering(*own._replace(**shards))
    torch.testing.assert_close(got, wants[dist.get_rank()].float())
    grads = [grad.full_tensor() for grad in torch.autograd.grad(got, list(shards.values()))]
    torch.testing.assert_close(grads, list(torch.autograd.grad(sum(wants) / len(wants), list(head.values()))))


def sequence_sharded_input(device):
    layout, (x, w, b, labels) = AsDTensor(device), tensors(device, (2, 4))
    want = F.cross_entropy(F.linear(x, w, b)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    want_grads = torch.autograd.grad(want, (x, w, b))
    for placement in (Shard(1), Replicate()):
        own = distribute_tensor(x.detach(), layout.mesh, [placement]).requires_grad_(), layout.part(w), layout.part(b)
        got = lk.LigerForCausalLMLoss(None, labels, WORDS, None, -100, None, *own)
        torch.testing.assert_close(got, want)
        grads = torch.autograd.grad(got, own)
        assert all(isinstance(grad, DTensor) for grad in grads)
        torch.testing.assert_close([grad.full_tensor() for grad in grads], list(want_grads))


def traffic(device):
    """Two all-gathers of 32 bytes, for the labels and for a chunk's tokens, and one all-reduce: whatever the labels."""
    x, world = torch.randn(6, WIDTH).to(device).requires_grad_(), dist.get_world_size()
    for rows, label in ((5, 0), (300, 300 * world - 1)):
        w, labels = torch.randn(rows, WIDTH, device=device, requires_grad=True), torch.full((6,), label, device=device)
        with Traffic() as sent:
            lk.liger_fused_linear_cross_entropy(x, w, labels, shards=dist.group.WORLD).backward()
        assert sent.calls == [("all_gather", 32), ("all_gather", 6 * 32), ("all_reduce", x.nbytes)]


def no_labels(device):
    x, w, _, labels = tensors(device)
    for layout, skip in itertools.product(layouts(device)[::2], (True, False)):
        own = x, layout.part(w)
        ignored = torch.full_like(labels, -100)
        loss = lk.liger_fused_linear_cross_entropy(*own, ignored, skip_ignored=skip, shards=layout.shards)
        dx, dw = torch.autograd.grad(loss, own)
        assert loss == 0 and not dx.any() and not layout.comparable(dw, [], 0)[0].any()


def faults_raise_on_every_rank(device):
    """Only the last rank has the fault. The ranks are still in step afterwards."""
    layout, (x, w, b, labels) = layouts(device)[1], tensors(device)
    is_last, own, shards = dist.get_rank() == dist.get_world_size() - 1, layout.part(w), layout.shards
    calls = (
        lambda target: lk.liger_fused_linear_cross_entropy(x, own, target, shards=shards),
        lambda target: lk.liger_cross_entropy(x @ own.T, target, shards=shards),
        lambda target: lk.linear_log_probs(x, own, target, shards=shards),
    )
    faults = (WORDS, "target holds"), (-1, "target holds"), (-100, "target differs"), (1, "target differs")
    for call, (label, message) in itertools.product(calls, faults):
        with pytest.raises(ValueError, match=message):
            call(torch.cat((labels.new_full((1,), label), labels[1:])) if is_last else labels)
    with pytest.raises(ValueError, match="score_ids holds"):
        lk.linear_log_probs(x, own, labels, score_ids=torch.full((7, 1), WORDS * is_last), shards=shards)
    with pytest.raises(ValueError, match="target differs"):
        lk.liger_fused_linear_cross_entropy(x[is_last:], own, labels[is_last:], shards=shards)
    with pytest.raises(ValueError, match="differ in their number of words"):
        lk.liger_fused_linear_cross_entropy(x, w[is_last:], labels, shards=dist.group.WORLD)
    _fused_loss(layout, [x, w, b], labels, {})


def bad_arguments(device):
    layout, (x, w, b, labels), group = AsDTensor(device), tensors(device), dist.group.WORLD
    for weight, bias, shards, message in (
        (w, None, "tp", "shards must be a process group"),
        (w, None, lk.VocabShards(vocab_size=3), "shards must be a process group"),
        (w, None, lk.VocabShards(group, [1] * 9), "shards.sizes is"),
        (w, None, lk.VocabShards(group, vocab_size=1000), "shards.vocab_size is 1000"),
        (w, b[1:], group, "bias must have shape"),
        (layout.part(w), None, group, "shards may give only vocab_size"),
        (layout.part(w), b, None, "bias must be a DTensor"),
        (layout.part(w, 1), None, None, "weight is a DTensor with the placements"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            lk.liger_fused_linear_cross_entropy(x, weight, labels, bias, shards=shards)


def whole_reference_beside_shards(device):
    (x, _, _, labels), group = tensors(device, (2, 3)), dist.group.WORLD
    ref_w = torch.randn(WORDS * dist.get_world_size(), WIDTH, device=device)
    own, ids, signs = ref_w.chunk(dist.get_world_size())[dist.get_rank()], labels.clamp(min=0), x[:, 0, 0].detach()
    reference = {"ref_input": x, "ref_weight": ref_w}
    for kind, inputs in (
        (chunked_loss.LigerFusedLinearDPOLoss, (own, x, labels)),
        (chunked_loss.LigerFusedLinearKTOLoss, (x, own, labels, None, signs > 0)),
        (chunked_loss.LigerFusedLinearGRPOLoss, (x, own, ids, labels != -100, signs)),
    ):
        with pytest.raises(ValueError, match="ref_weight must be sharded"):
            kind(use_ref_model=True, shards=group)(*inputs, **reference)


def smoothing_on_a_rank_without_words(device):
    """The first rank has them all. The other has nothing to smooth over."""
    layout, whole = layouts(device)[2], torch.randn(3, WORDS).to(device).requires_grad_()
    own, labels = layout.part(whole[None], 2), torch.tensor([0, -100, WORDS - 1], device=device)
    loss = lk.nn.LigerMegatronCrossEntropy(label_smoothing=0.1, label_smoothing_formula="pytorch")
    got = loss(own, labels[None], layout.shards)[0]
    want = F.cross_entropy(whole, labels, reduction="none", label_smoothing=0.1 * (dist.get_rank() == 0))
    torch.testing.assert_close(got, want)
    (grad,), (want_grad,) = torch.autograd.grad(got.sum(), own), torch.autograd.grad(want.sum(), whole)
    torch.testing.assert_close(*layout.comparable(grad[0], [want_grad], 1))


def liger_s_functions(device):
    world, rank, group = dist.get_world_size(), dist.get_rank(), dist.group.WORLD
    x, w = (torch.randn(shape).to(device).requires_grad_() for shape in ((6, WIDTH), (9 * world, WIDTH)))
    labels, upstream = torch.randint(9 * world, (6,)).to(device), torch.randn(2, 6).to(device)
    labels[1], own = -100, w.detach().chunk(world)[rank].requires_grad_()
    live, log_p = labels != -100, (x.double() @ w.double().T / 0.8).log_softmax(-1)
    want = F.nll_loss(log_p, labels, reduction="none"), -(log_p.exp() * log_p).sum(-1) * live
    got = lk.nn.liger_fused_linear_scaled_cross_entropy_tp(x, own, labels, group, 0.8, return_entropy=True)
    torch.testing.assert_close(torch.stack(got), torch.stack(want).float())
    dx, dw = torch.autograd.grad(torch.stack(want), (x, w), upstream.double())
    torch.testing.assert_close(torch.autograd.grad(torch.stack(got), (x, own), upstream), (dx, dw.chunk(world)[rank]))

    whole = (x @ w.T).detach().double().requires_grad_()
    for formula in ("pytorch", "megatron"):
        spread = 0.2 / (9 * world - (formula == "megatron"))
        at_label = 0.8 + spread * (formula == "pytorch")
        goal = torch.full_like(whole, spread).scatter(1, labels.clamp(min=0)[:, None], at_label)
        want = F.cross_entropy(whole, goal, reduction="none") * live
        logits = whole.detach().float().chunk(world, 1)[rank].reshape(3, 2, 9).requires_grad_()
        loss = lk.nn.LigerVocabParallelCrossEntropy(label_smoothing=0.2, label_smoothing_formula=formula)
        got = loss(logits, labels.view(3, 2), group).flatten()
        torch.testing.assert_close(got, want.float())
        (want_grad,), (grad,) = (
            torch.autograd.grad(y, z, upstream[0].to(y)) for y, z in ((want, whole), (got, logits))
        )
        torch.testing.assert_close(grad.view(6, 9), want_grad.float().chunk(world, 1)[rank])


def wide_shard(device):
    """Rows of many tiles and a tail, in bf16, as in training."""
    x, w = (torch.randn(shape).to(device, torch.bfloat16).requires_grad_() for shape in ((300, 64), (16032, 64)))
    labels = torch.randint(len(w), (300,)).to(device)

    def ours(x, w, shards):
        return lk.liger_fused_linear_cross_entropy(x, w, labels)

    compare(AsDTensor(device), ours, lambda x, w: plain_loss(x @ w.T, labels), [x, w], axes=(None, 0))


def _without_waiting(function):
    torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def host_never_waits(device):
    """Megatron captures its loss in CUDA graphs."""
    x, w, _, labels = tensors(device, (3, 2))
    logits, group = (x @ w.T).detach().requires_grad_(), dist.group.WORLD

    def step():
        lk.liger_fused_linear_cross_entropy(x, w, labels, skip_ignored=False, shards=group).backward()
        lk.nn.LigerMegatronCrossEntropy(label_smoothing=0.1)(logits, labels, group).sum().backward()

    step()
    _without_waiting(step)
