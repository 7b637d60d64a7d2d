"""Counting what happens on the stand-in while a test watches."""

from collections import Counter
from contextlib import contextmanager


class Tally:
    def __init__(self):
        self._open = []

    def add(self, key):
        for counts in self._open:
            counts[key] += 1

    @contextmanager
    def counting(self):
        """Gives the counts of all that is added meanwhile."""
        self._open.append(counts := Counter())
        try:
            yield counts
        finally:
            self._open.pop()
