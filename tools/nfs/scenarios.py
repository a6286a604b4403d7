"""What the store must do on NFS, on each kind of mount. tools/test-nfs runs this."""

import sys
import time
import traceback
from pathlib import Path

import rig

MOUNTS = {
    "v4.2": ("server:/", "vers=4.2"),
    "v3": ("server:/mnt/export", "vers=3"),
    "v3-nolock": ("server:/mnt/export", "vers=3,nolock"),
}
TAKEOVER_SECONDS = 60


def cache(mount, name):
    return f"/mnt/{mount}/{mount}-{name}"


def results(jobs):
    return [job.result(rig.PATIENCE) for job in jobs]


def one_build_per_key(a, b, mount):
    root, keys = cache(mount, "race"), [{"shape": [size]} for size in range(5)]
    workers = results([each.start("build", root=root, keys=keys, seconds=1) for each in (a, b) * 3])
    for outcomes in zip(*workers, strict=True):
        assert sum(built for built, _ in outcomes) == 1, outcomes
        assert len({package for _, package in outcomes}) == 1, outcomes
    assert b.call("verify", root=root) == []
    return f"{len(keys)} builds for {len(keys)} keys, by {len(workers)} processes"


def no_stale_miss(a, b, mount):
    root = cache(mount, "stale")
    # Each misses one folder further down: the cache, family, structure, slot, and the file.
    # The last C library is an older one, since the first graph would serve a newer one.
    keys = [{}, {"class_name": "Other"}, {"dtype": "float16"}, {"shape": [2]}, {"libc": "glibc 1"}]
    looks = []
    for number, fields in enumerate(keys):
        flag = f"stale-{mount}-{number}"
        builder = start_holding(a, root, fields, flag)
        waiter = b.start("wait_and_look", root=root, fields=fields, flag=flag)
        b.call("holding", flag=flag)
        a.call("release", flag=flag)
        looks.append(results([builder, waiter])[1])
    plain, fresh = map(sum, zip(*looks, strict=True))
    assert fresh == len(keys), looks
    return f"seen {fresh} of {len(keys)} times (by a plain look-up, {plain})"


def prune_during_reads(a, b, mount):
    root, flag = cache(mount, "prune"), f"prune-{mount}"
    a.call("put_pinned", root=root)
    reader = b.start("keep_reading", root=root, flag=flag)
    try:
        a.call("churn", root=root, rounds=8)
    finally:
        b.call("release", flag=flag)
    seen = reader.result(rig.PATIENCE)
    assert set(seen) == {"hit", "miss", "pinned hit"}, seen
    assert b.call("verify", root=root) == []
    return f"{sum(seen.values())} look-ups, no wrong bytes, no error, no pinned miss"


def two_users(a, b, mount):
    for mode in (0o2770, 0o770):
        root = cache(mount, f"users-{mode:o}")
        a.call("make_group_folder", root=root, mode=mode)
        a.call("build", root=root, keys=[{}], user=2001)
        assert b.call("use", root=root, fields={}, user=2002), "last use was not recorded"
        assert b.call("build", root=root, keys=[{"revision": "r2"}], user=2002)[0][0]
        assert b.call("doctor", root=root, user=2002)["permissions"] == "ok"
        assert a.call("prune_all", root=root, user=2001) == 2
        assert b.call("verify", root=root, user=2002) == []
    return "each reads, locks, adds to and prunes the other's work"


def holder_process_killed(a, b, mount):
    root, flag = cache(mount, "process"), f"process-{mount}"
    start_holding(a, root, {}, flag)
    locks = b.call("doctor", root=root)["locks"]
    assert locks == ("warning" if "nolock" in mount else "ok"), locks
    a.call("kill_holder", flag=flag)
    return take_over(b, {mount: root})[mount][0]


def holder_paused(a, b):
    roots = {mount: cache(mount, "paused") for mount in MOUNTS}
    holders = {mount: start_holding(a, roots[mount], {}, f"paused-{mount}") for mount in MOUNTS}
    with a.paused():
        taken = take_over(b, roots)
    for mount, holder in holders.items():
        a.call("release", flag=f"paused-{mount}")
        _, package = holder.result(rig.PATIENCE)
        assert package == taken[mount][1], "the woken holder did not yield to the first writer"
        assert a.call("verify", root=roots[mount]) == []
    return {mount: summary for mount, (summary, _) in taken.items()}


def holder_machine_killed(a, b):
    roots = {mount: cache(mount, "killed") for mount in MOUNTS}
    for mount, root in roots.items():
        start_holding(a, root, {}, f"killed-{mount}")
    a.kill()
    return {mount: summary for mount, (summary, _) in take_over(b, roots).items()}


def start_holding(guest, root, fields, flag):
    job = guest.start("hold", root=root, fields=fields, flag=flag)
    guest.call("holding", flag=flag)
    return job


def take_over(guest, roots):
    """By mount: how long the guest took to get the lock and build, and what it built."""
    start, ends, jobs = time.monotonic(), {}, {}
    for mount, root in roots.items():
        jobs[mount] = guest.start("build", root=root, keys=[{}])
        jobs[mount].add_done_callback(lambda _, mount=mount: ends.update({mount: time.monotonic()}))
    outcomes = dict(zip(jobs, results(jobs.values()), strict=True))
    taken = {}
    for mount, [(built, package)] in outcomes.items():
        assert guest.call("verify", root=roots[mount]) == []
        seconds = ends[mount] - start
        assert built and seconds < TAKEOVER_SECONDS, (mount, built, seconds)
        taken[mount] = f"taken over and built in {seconds:.0f} s", package
    return taken


def report(scenario, mounts, *arguments):
    """Prints a line for each mount, and returns whether each passed."""
    try:
        found = scenario(*arguments)
        lines = found if isinstance(found, dict) else dict.fromkeys(mounts, found)
    except Exception:
        traceback.print_exc()
        lines = None
    for mount in mounts:
        outcome = f"ok: {lines[mount]}" if lines else "FAILED"
        print(f"{mount:10} {scenario.__name__.replace('_', ' '):22} {outcome}", flush=True)
    return [lines is not None] * len(mounts)


def main(work):
    print(f"Booting three guests. Their logs are in {work}.", flush=True)
    passed = []
    with rig.clients(work) as (a, b):
        for mount, (source, options) in MOUNTS.items():
            for guest in (a, b):
                guest.call("mount", source=source, point=f"/mnt/{mount}", options=options)
        for mount in MOUNTS:
            for scenario in (
                two_users,  # First, since it times nothing and outlasts the server's grace period.
                one_build_per_key,
                no_stale_miss,
                prune_during_reads,
                holder_process_killed,
            ):
                passed += report(scenario, [mount], a, b, mount)
        for scenario in (holder_paused, holder_machine_killed):
            passed += report(scenario, MOUNTS, a, b)
    print(f"{sum(passed)} passed, {passed.count(False)} failed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
