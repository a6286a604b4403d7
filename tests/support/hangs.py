"""A folder that stops answering, as a dead mount does."""

import fcntl
import os
import threading

_BY_PATH = "stat lstat open scandir listdir link rename replace unlink mkdir rmdir utime"
_BY_DESCRIPTOR = "fstat read write fsync fchmod close"


class Mount:
    """Blocks the system calls on a folder and its open files while it hangs."""

    def __init__(self, folder, patch=setattr):
        self.calls = 0
        self._folder = str(folder)
        self._hangs_from = None
        self._answering = threading.Event()
        self._descriptors = set()
        for name in f"{_BY_PATH} {_BY_DESCRIPTOR}".split():
            patch(os, name, self._wrap(name, getattr(os, name)))
        patch(fcntl, "flock", self._wrap("flock", fcntl.flock))

    def hang(self, after=0):
        """Answers `after` more calls, and then none."""
        self._answering = threading.Event()
        self._hangs_from = self.calls + after

    def answer(self):
        self._hangs_from = None
        self._answering.set()

    def before_each_call(self):
        self.calls += 1
        if self._hangs_from is not None and self.calls > self._hangs_from:
            self._answering.wait()

    def _wrap(self, name, real):
        def call(target=".", *args, **kwargs):
            is_ours = target in self._descriptors or str(target).startswith(self._folder)
            if is_ours:
                self.before_each_call()
            if name == "close":
                self._descriptors.discard(target)
            result = real(target, *args, **kwargs)
            if is_ours and name == "open":
                self._descriptors.add(result)
            return result

        return call
