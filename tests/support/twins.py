"""An attached target beside a plain one that has the same things done to it."""

import dataclasses

import torch

import warmpipe


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


class Twins:
    def __init__(self, make, run, *, tolerance=1e-4, **options):
        self.plain, self.target = make(), make()
        self.cached = warmpipe.attach(self.target, **options)
        self._run = run
        self._tolerance = tolerance
        self.output = None

    def do(self, change):
        change(self.plain)
        change(self.target)

    def agree(self, *, moved=True, eager=False, **arguments):
        """Asserts that both give one output, and how it was served. Returns the counters' rise.

        `moved` asserts that the plain output is not the last one, so agreement proves something.
        """
        before = dataclasses.asdict(self.cached.stats)
        with torch.no_grad():
            expected = self._run(self.plain, **arguments)
            actual = self._run(self.target, **arguments)
        assert actual.shape == expected.shape
        assert distance(actual, expected) < self._tolerance
        if moved and self.output is not None and self.output.shape == expected.shape:
            assert distance(self.output, expected) > 10 * self._tolerance, "the change did nothing"
        self.output = expected
        rise = {name: n - before[name] for name, n in dataclasses.asdict(self.cached.stats).items()}
        assert (rise["eager_calls"] > 0) == eager
        assert eager or rise["compiled_calls"] > 0
        return type(self.cached.stats)(**rise)

    def same_graph(self, **arguments):
        rise = self.agree(**arguments)
        assert (rise.compiles, rise.loads) == (0, 0)

    def other_graphs(self, count=1, **arguments):
        """Built now, or by an earlier test that shares the cache."""
        rise = self.agree(**arguments)
        assert rise.compiles + rise.loads == count
