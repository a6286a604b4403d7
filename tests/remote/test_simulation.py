"""Pushes, pulls, pins, prunes, repairs and leases side by side, with faults at each request.

After each schedule, every pinned or acknowledged entry pulls whole and signed, and no node has
taken code that the team did not sign. The index and the shortlists may be wrong, and a graph that
a node serves under another revision outlasts a prune by age. `SCHEDULES=0:10000` runs other seeds.
"""

import gzip
import json
import logging
import math
import os
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.entries import make_entry, make_key
from support.fleet import fetch, reading
from support.simulation import ADDRESS, LONGEST_FLIGHT, World
from warmpipe import Cache
from warmpipe.errors import CorruptArtifact, WarmpipeError
from warmpipe.keys.encoding import canonical
from warmpipe.remote import remote_paths
from warmpipe.remote.addresses import parse_address
from warmpipe.remote.backends import claims, flat
from warmpipe.remote.reading import catalog, double_check, shortlists, uses
from warmpipe.remote.sync import noting_uses
from warmpipe.remote.sync.commands import opener, pull, push
from warmpipe.remote.sync.leases import RemoteTurns
from warmpipe.remote.trust import signing, signing_keys
from warmpipe.store import Store
from warmpipe.store.contents.pins_and_uses import Use
from warmpipe.store.tree import Tree

SEEDS = range(*map(int, os.environ.get("SCHEDULES", "0:300").split(":")))
REVISIONS = ("r0", "r1", "r2")  # The first two share their graph, and so all their blobs.


def entry(revision, builder):
    return make_entry(revision=revision, payload=f"{builder} {revision == 'r2'}".encode())


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """The keys, and the caches that push. A and B are the team's, and A has pinned r0."""
    folder = tmp_path_factory.mktemp("team")
    stores = {name: Store(folder / name) for name in ("a", "b", "outsider", "empty")}
    built = {
        (name, revision): (stores[name].publish(*entry(revision, name)), entry(revision, name)[1])
        for name in ("a", "b", "outsider")
        for revision in REVISIONS
    }
    Cache(folder / "a").pin(make_key(revision="r0").id)
    for name in ("key", "foreign"):
        signing_keys.generate(folder / name)
    keys = {name: signing_keys.read_private(folder / name) for name in ("key", "foreign")}
    return SimpleNamespace(key=folder / "key", keys=keys, stores=stores, built=built)


class Node:
    """A cache in memory, with what `pull` needs of one."""

    root = Path("/nonexistent")

    def __init__(self):
        self.entries = {}

    def check_access(self):
        pass

    def at(self, key):
        return None

    def read_blob(self, ref):
        raise CorruptArtifact("it is missing")

    def publish_signed(self, entry, *, replace):
        self.entries[entry.manifest.key.model.revision] = entry.blobs
        return True


class Schedule:
    def __init__(self, team, world):
        self.team, self.world, self.random = team, world, world.random
        self.acknowledged = {}  # When the last successful push of each revision began.
        self.pinned = set()
        self.served = set()  # The revisions whose graph a node has reported, under another.
        self.pruned_until = dict.fromkeys(REVISIONS, -math.inf)
        self.taken, self.turns, self.planted_damage = [], [], set()
        self.trust = {"trust_keys": f"{team.key}.pub", "trust_unsigned": False}

    def run(self):
        """Returns what went wrong."""
        for revision in REVISIONS:
            self.start_with(revision)
        if self.random.random() < 0.5:
            self.serve_another_revision()
        kinds = [self.push] * 3 + [self.prune] * 3 + [self.repair, self.pin, self.pull]
        kinds += [self.read_through, self.push_unsigned, self.forge, self.lease]
        kinds += [self.misindex] * 2 + [self.prune_by_age] * 2
        self.world.run(self.random.sample(kinds, self.random.randint(3, 6)))
        final = {}
        with suppress(WarmpipeError):
            self.pull(final)
        kept = {r for r, since in self.acknowledged.items() if since > self.pruned_until[r]}
        listed = {r for r in REVISIONS if self.teams_manifest(r)} - self.planted_damage
        ours = [blobs for (name, _), (_, blobs) in self.team.built.items() if name != "outsider"]
        wrong = {
            "a pinned entry is lost": self.pinned - final.keys(),
            "an acknowledged entry is lost": kept - final.keys(),
            "a listed entry can't be used": listed - final.keys(),
            "unsigned code was taken": [blobs for blobs in self.taken if blobs not in ours],
            "a turn has two holders": len(self.turns) - len({*self.turns}),
        }
        return [fault for fault, found in wrong.items() if found]

    def start_with(self, revision):
        state = self.random.choice(["absent", "sound", "sound", "pinned", "unsigned", "foreign"])
        state = "damaged" if self.random.random() < 0.1 else state
        if state != "absent":
            builder = "outsider" if state in ("unsigned", "foreign") else "a"
            manifest, blobs = self.team.built[builder, revision]
            key = self.team.keys["foreign" if state == "foreign" else "key"]
            self.plant(
                manifest, blobs, [] if state == "unsigned" else [signing.sign(manifest, key)]
            )
        if state == "damaged":
            self.world.put(remote_paths.manifest(manifest.key), manifest.encode()[:99])
            self.planted_damage.add(revision)
        if state in ("sound", "pinned"):
            self.acknowledged[revision] = 0
            self.world.put(f"{remote_paths.USED}/{manifest.id}", b"", age=86_400)
        if state == "pinned":
            self.world.put(remote_paths.pin(manifest.id), b"")
            self.pinned.add(revision)

    def plant(self, manifest, blobs, signatures):
        files = {remote_paths.blob(ref): blobs[role] for role, ref in manifest.blobs.items()}
        files |= {remote_paths.signature(manifest, data): data for data in signatures}
        for path, data in {**files, remote_paths.manifest(manifest.key): manifest.encode()}.items():
            self.world.put(path, data, age=86_400)

    def stored(self, revision):
        return self.world.files.get(remote_paths.manifest(make_key(revision=revision)), [None])[0]

    def teams_manifest(self, revision):
        return any(self.team.built[n, revision][0].encode() == self.stored(revision) for n in "ab")

    def some(self):
        return self.random.sample(REVISIONS, self.random.randint(1, 3))

    def cache(self, store="empty"):
        return Cache(self.team.stores[store].root, sign_key=self.team.key)

    def push(self):
        name, revisions, began = self.random.choice("ab"), self.some(), self.world.now
        ids = [make_key(revision=revision).id for revision in revisions]
        push(self.team.stores[name], ADDRESS, ids, sign_key=self.team.key)
        if not self.world.client.is_dead:
            self.acknowledged |= {r: max(began, self.acknowledged.get(r, 0)) for r in revisions}
            self.pinned |= {"r0"} & {*revisions} if name == "a" else set()

    def push_unsigned(self):
        push(self.team.stores["outsider"], ADDRESS)

    def forge(self):
        """Offers other code under the team's signatures, and adds it where there is no entry."""
        revision = self.random.choice(REVISIONS)
        manifest, blobs = self.team.built["outsider", revision]
        borrowed = [signing.sign(self.team.built["a", revision][0], self.team.keys["key"])]
        if not self.stored(revision):
            self.plant(manifest, blobs, borrowed)
        for path in shortlists.naming(manifest):
            self.world.put(path, shortlists.encode([shortlists.Row(manifest, borrowed, b"{}")]))
        self.world.put(remote_paths.blob(manifest.blobs["package"]), blobs["package"])

    def prune(self):
        revision = self.random.choice([*REVISIONS, "r*", "none"])
        try:
            self.cache().prune(filters=[f"revision={revision}"], remote=ADDRESS)
        finally:
            self.count_as_pruned(REVISIONS if revision == "r*" else {revision} & {*REVISIONS})

    def serve_another_revision(self):
        """A node has reported r2's graph. Its own cache has that only as a fine-tune's entry."""
        manifest = self.team.built["a", "r2"][0]
        if self.stored("r2") == manifest.encode():
            tuned = manifest.adopted("a fine-tune", "acme/tuned")
            rate, self.world.fault_rate = self.world.fault_rate, 0
            used = Counter([Use(tuned.id, tuned.graph)])
            assert noting_uses._send(parse_address(ADDRESS), Tree(Path(os.devnull)), {}, used)
            self.world.fault_rate = rate
            self.served.add("r2")

    def prune_by_age(self):
        try:
            self.cache().prune(older_than="12h", remote=ADDRESS)
        finally:
            self.count_as_pruned({*REVISIONS} - self.served)

    def count_as_pruned(self, revisions):
        in_flight = LONGEST_FLIGHT * ("late" in self.world.faults)
        self.pruned_until |= dict.fromkeys(revisions, self.world.now + in_flight)

    def misindex(self):
        """Writes an index whose rows give the outsider's blobs for the team's entries."""
        rows = {}
        for revision in filter(self.teams_manifest, REVISIONS):
            wrong = self.team.built["outsider", revision][0]
            path = remote_paths.manifest(wrong.key)
            file = self.world.files[path][1]
            rows[path] = file.size, file.tag, json.loads(wrong.encode())
        self.world.put(remote_paths.INDEX, gzip.compress(json.dumps(rows).encode()))

    def repair(self):
        self.cache(self.random.choice(["b", "empty"])).verify(repair=True, remote=ADDRESS)

    def pin(self):
        revision = self.random.choice(REVISIONS)
        self.cache().pin(make_key(revision=revision).id, remote=ADDRESS)
        if self.teams_manifest(revision) or not self.stored(revision):
            self.pinned |= {revision} - self.planted_damage

    def pull(self, into=None):
        node = Node()
        node.entries = node.entries if into is None else into
        try:
            pull(node, ADDRESS, **self.trust)
        finally:
            self.taken += node.entries.values()

    def read_through(self):
        found, _ = fetch(reading(ADDRESS, **self.trust), revision=self.random.choice(REVISIONS))
        if found:
            self.taken.append(found.blobs)

    def lease(self):
        """Two nodes take turns, and neither waits for the other."""

        def hold(turn, heart):
            self.turns.append(turn)
            heart[1](canonical(heart[0]))

        nodes = [RemoteTurns(opener(ADDRESS)(), "build") for _ in range(2)]
        for node, state in [(node, node.observe()) for node in nodes]:
            node.claim(state.turn + 1, partial(hold, state.turn + 1))


def faults_of(seed, team):
    world = World(seed)
    with pytest.MonkeyPatch.context() as patch:
        world.install(patch)
        patch.setattr(logging.getLogger("warmpipe"), "disabled", True)
        patch.setattr(catalog, "_FEW", world.random.choice([0, 0, 8]))
        patch.setenv("WARMPIPE_TRUST_UNSIGNED", world.random.choice("01"))
        return Schedule(team, world).run(), world.faults


def test_nothing_is_lost_and_nothing_unsigned_is_taken(team):
    wrong, injected = {}, Counter()
    for seed in SEEDS:
        found, faults = faults_of(seed, team)
        wrong |= {seed: found} if found else {}
        injected.update(faults)
    print(len(SEEDS), "schedules;", dict(injected), Counter(sum(wrong.values(), [])))  # noqa: RUF017
    assert not wrong
    assert len(injected) == 8


PLANTED = {
    "no claims": (flat.FlatRemote, "claimed", lambda self, work, **_: nullcontext(self)),
    "a claim never runs out for its holder": (claims.Claim, "check", lambda self: None),
    "one listing is believed": (double_check, "listed_twice", lambda remote, at: remote.files(at)),
    "the index is believed": (catalog.Catalog, "_proven_row", catalog.Catalog.indexed),
    "a graph's use is not recorded": (uses, "notes", lambda names, **_: {}),
    "any signature will do": (signing.Trust, "admit", lambda self, m, files, origin: files),
}


@pytest.mark.parametrize(
    "fault", [pytest.param(n, marks=[] if "signature" in n else pytest.mark.wide) for n in PLANTED]
)
def test_the_simulation_finds_a_planted_fault(fault, team, monkeypatch):
    monkeypatch.setattr(*PLANTED[fault])
    assert any(faults_of(seed, team)[0] for seed in range(10_000))
