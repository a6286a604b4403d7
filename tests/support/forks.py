"""Real processes that start in milliseconds, and faults in their file operations."""

import errno
import multiprocessing
import os
import signal
import traceback

PATIENCE = 60
FILE_OPERATIONS = "open write fsync fchmod close link rename replace unlink mkdir rmdir utime"

context = multiprocessing.get_context("fork")


class Fork:
    """Runs a function in a child process. As a context manager, it kills the child at the end."""

    def __init__(self, function, *args):
        self._answer, sender = context.Pipe(duplex=False)

        def run():
            try:
                sender.send((True, function(*args)))
            except BaseException:
                sender.send((False, traceback.format_exc()))

        self.process = context.Process(target=run, daemon=True)
        self.process.start()
        sender.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def result(self):
        """What the function returned, or `"killed"`."""
        assert self._answer.poll(PATIENCE), "the child process hangs"
        try:
            returned, value = self._answer.recv()
        except EOFError:
            returned, value = True, "killed"
        self.process.join()
        assert returned, value
        return value

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()


def at_file_operation(number, fault):
    """Calls `fault` before the operation of this number. Returns the list of those begun.

    Use it in a `Fork`: it can't be undone.
    """
    begun = []

    def wrap(name, real):
        def operation(*args, **kwargs):
            begun.append(name)
            if len(begun) == number + 1:
                fault()
            return real(*args, **kwargs)

        return operation

    for name in FILE_OPERATIONS.split():
        setattr(os, name, wrap(name, getattr(os, name)))
    return begun


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def failing(code=errno.ENOSPC):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail
