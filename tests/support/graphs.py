"""Real graphs that are built once for the whole run."""

import warmpipe
from support.modules import inputs, net
from warmpipe.keys import package
from warmpipe.store import Store


def copy_of_nets_graph(shared_cache, folder):
    """Puts the graph of `net()(*inputs())` into a cache of the test's own. Returns its manifest."""
    store = Store(shared_cache)
    manifest = store.get(warmpipe.Cache(shared_cache).compile(net(), inputs()).id)
    return Store(folder).publish(manifest, store.read(manifest))


def library_of(cache, entry):
    store = Store(cache.dir)
    members = package.unpack(store.read(store.get(entry.id))["package"])
    (library,) = (data for name, data in members.items() if name.endswith(".so"))
    return library
