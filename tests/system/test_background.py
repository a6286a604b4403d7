"""The exit waits for all the work in the background together, with one deadline."""

import subprocess
import sys
import textwrap


def run(code):
    start = "import threading, time; from warmpipe.system import background\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)


def test_builds_are_cancelled_first_and_their_pushes_are_awaited():
    done = run("""
        cancel, pushes = threading.Event(), background.Work()
        def push():
            print("cut short", pushes.pause(3600))
        def build():
            cancel.wait()
            pushes.start(push)
        background.at_the_end(lambda: print("the end"))
        background.Work(cancel=cancel).start(build)
    """)
    assert done.stdout.splitlines() == ["cut short True", "the end"]


def test_the_waits_do_not_add_up_and_a_loss_is_named():
    done = run("""
        background.EXIT_SECONDS = 1  # One after the other, these would pass the test's timeout.
        for _ in range(100):
            background.Work(loss="a push was lost").start(threading.Event().wait)
    """)
    assert done.stderr == "a push was lost\n"


def test_the_exit_waits_for_a_builds_thread_to_free_what_it_holds():
    """A thread that is still freeing tensors would abort the process."""
    done = run("""
        from warmpipe.serving.misses.scheduler import Job, Scheduler
        class Work:
            def __del__(self): time.sleep(1.5), print("freed")
        scheduler, job = Scheduler(), Job(((b"", None), ()), None)
        started = threading.Event()
        scheduler.start(job, lambda work=Work(): started.wait())
        started.set()
        job.future.result()
        background.at_the_end(lambda: print("the end"))
    """)
    assert done.stdout.splitlines() == ["freed", "the end"]
