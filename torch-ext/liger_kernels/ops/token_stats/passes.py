"""The forward and the backward of a token's statistics, on the kernel. `upstream` is the statistics' gradient."""

from torch import Tensor

from ... import _runtime as rt
from ..._runtime import Layout, layout
from .._shared.outputs import empty_like
from .kernels import token_kernel
from .reference import LEAST, TOP, StatsOptions, combined, zero_stats
from .shards import WHOLE, Shard, from_each_rank

_NO_CAP, _QUICK_TANH, _EXACT_TANH = range(3)


@rt.planned
def _plan(
    logits: Layout,
    class_weight: Layout | None,
    options: StatsOptions,
    shard: Shard,
    *,
    find_stats: bool,
    grad_stride: int | None = None,
    by_prob: bool = False,
) -> rt.Launch:
    """A launch on (logits, class_weight, labels, stats, upstream, gradient). The last four are read in place."""
    backward, itemsize = grad_stride is not None, logits.dtype.itemsize
    # The quick tanh is off by 1e-7 of the cap, far below a 16-bit logit's rounding.
    capped = (
        _NO_CAP if not options.softcap else _QUICK_TANH if itemsize == 2 and options.softcap <= 256 else _EXACT_TANH
    )
    streamed = (itemsize + 4 * bool(class_weight)) * (find_stats + backward) + itemsize * backward
    fp32_values = 4 + 4 * bool(options.softcap) + 4 * options.entropy + options.total + options.argmax + 3 * find_stats
    tiles = rt.plan_tiles(
        rt.chip(logits.device), rt.Pattern.STREAM, logits.width, streamed=streamed, fp32_values=fp32_values
    )
    return rt.Launch(
        token_kernel,
        logits.device,
        tiles,
        programs=tiles.grid(logits.n_rows),
        copy=rt.uneven_rows(logits, class_weight),
        n_rows=logits.n_rows,
        stride=rt.row_stride(logits),
        out_stride=grad_stride or 0,
        first_word=shard.first,
        scale=float(options.scale),
        softcap=float(options.softcap),
        WIDTH=logits.width,
        FIND=find_stats,
        SHARDED=bool(shard.group),
        SCALED=options.scale != 1,
        CAPPED=capped,
        ENTROPY=options.entropy,
        TOTAL=options.total,
        ARGMAX=options.argmax,
        BY_PROB=by_prob,
        COLS=tiles.cols,
        UNFUSED=tiles.unfused,
        STAGES=tiles.stages,
    )


def fill_stats(
    stats: Tensor,
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    options: StatsOptions,
    shard: Shard = WHOLE,
) -> None:
    """`forward` into zeros that the caller has. These and the labels are contiguous."""
    if logits.shape[1]:
        launch = _plan(layout(logits), layout(class_weight), options, shard, find_stats=True)
        launch(logits, class_weight, labels, stats, None, None)
    else:  # this rank has only padding
        stats[:, TOP] = LEAST
    if shard.group and len(stats):  # so far they are this rank's partials
        stats.copy_(combined(from_each_rank(stats, shard), options))


@rt.op_pass("token_stats_forward", outputs=lambda logits, **_: zero_stats(logits))
def forward(
    logits: Tensor, labels: Tensor, class_weight: Tensor | None, options: StatsOptions, shard: Shard = WHOLE
) -> Tensor:
    stats = zero_stats(logits)
    fill_stats(stats, logits, labels.contiguous(), class_weight, options, shard)
    return stats


@rt.op_pass("token_stats_backward", outputs=lambda logits, **_: empty_like(logits))
def backward(
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    stats: Tensor,
    upstream: Tensor,
    options: StatsOptions,
    shard: Shard = WHOLE,
) -> Tensor:
    grad = empty_like(logits)
    if width := logits.shape[1]:
        launch = _plan(layout(logits), layout(class_weight), options, shard, find_stats=False, grad_stride=width)
        launch(logits, class_weight, labels.contiguous(), stats.contiguous(), upstream.contiguous(), grad)
    return grad


def backward_in_place(
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    stats: Tensor,
    upstream: Tensor,
    options: StatsOptions,
    shard: Shard = WHOLE,
    *,
    find_stats: bool,
    by_prob: bool = False,
) -> None:
    """The logits become their gradient. With `find_stats` the same launch fills `stats` first.

    `by_prob` multiplies a token's upstream by its label's probability. All but the logits are contiguous.
    """
    if shard.group and find_stats:  # the ranks have to meet between the two, so these are two launches
        fill_stats(stats, logits, labels, class_weight, options, shard)
        find_stats = False
    if not logits.shape[1]:
        return
    launch = _plan(
        layout(logits),
        layout(class_weight),
        options,
        shard,
        find_stats=find_stats,
        grad_stride=logits.stride(0),
        by_prob=by_prob,
    )
    launch(logits, class_weight, labels, stats, upstream, logits)
