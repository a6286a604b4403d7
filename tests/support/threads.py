"""Runs code at a chosen moment of another thread's work."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from support.keys import Watcher
from support.modules import inputs, net
from warmpipe.graph.eager.shadow import Shadow
from warmpipe.graph.tracing.export import export


def while_another_thread_traces(action):
    """What `action` returns in a second thread, while this one is inside `torch.export`."""
    call, run, results = Watcher(net(), *inputs()).call(), Shadow.run, []

    def run_after_action(shadow):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(action))
        return run(shadow)

    with mock.patch.object(Shadow, "run", run_after_action):
        export(call, dynamic=False, lift=False)
    return results[0].result()
