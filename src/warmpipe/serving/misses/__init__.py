"""Handles a call whose graph is not loaded yet. Start reading at `resolve.py`.

Code below `serving/` reports a failure by raising an error from `graph/errors.py`. The resolver and
the builder turn it into a `Refused`, and from there on it is a value. `RULES` in `refusals.py` says
how long each kind of reason lasts, whether other processes learn of it, and whether parts may help.

Every build is a `Job` with a future, which a `Scheduler` runs. There are three kinds:

- A blocking build takes the lock, traces and compiles in the caller's thread.
- A parallel build belongs to a rehearsal with several jobs. The caller traces and goes on eagerly,
  while a thread holds the lock and compiles. Then the caller rehearses again.
- A background build traces a frozen copy in a thread, which then takes the lock and compiles.

A trace leaves reference cycles that hold the weights, and a full garbage collection pauses every
thread. So a background build collects only the young generations. The next call makes a full
collection if the build failed, if the module refers to itself, or if other code collected during
the trace, as Python 3.14's incremental collector does.
"""
