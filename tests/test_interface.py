"""A program written against the recorded interface keeps working."""

import pytest

from .interface import arguments, breaks, current, recorded


def test_nothing_public_has_disappeared():
    assert breaks(recorded(), current()) == []


def test_everything_public_is_recorded():
    assert current() == recorded(), "run `make interface`"


@pytest.mark.parametrize(
    "changed, complaint",
    [
        (lambda x, eps=1, more=0, *, dtype=None, most=0: 0, None),
        (lambda x, eps=1, dtype=None: 0, None),
        (None, "is gone"),
        (lambda x, eps=1: 0, "lost dtype=None"),
        (lambda x, eps=2, *, dtype=None: 0, "lost eps=1"),
        (lambda x, eps=1, *, dtype=None, more: 0, "needs more"),
        (lambda x, *, eps=1, dtype=None: 0, "order"),
        (lambda x, more=0, eps=1, *, dtype=None: 0, "order"),
    ],
)
def test_a_break_is_noticed(changed, complaint):
    found = breaks({"f": arguments(lambda x, eps=1, *, dtype=None: 0)}, {"f": arguments(changed)} if changed else {})
    assert complaint in found[0] if complaint else not found
