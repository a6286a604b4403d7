"""What upkeep needs of a place that holds entries: a cache folder, or a remote."""

from collections.abc import Callable, Collection
from typing import Literal, Protocol

from warmpipe.store.upkeep.inventory import Fault, Inventory
from warmpipe.store.upkeep.plans import Plan, PruneReport
from warmpipe.system.daemons import Result

UsesKnown = Literal["all", "some", "none"]
"""Which uses of its entries a place learns of. A node may lack the right to tell a remote."""
Remedies = dict[str, tuple[Fault, str]]
"""By path, each fault that a repair has dealt with, and the words for what it did."""


class Backend(Protocol):
    name: str
    is_remote: bool
    uses_known: UsesKnown

    def inspect(self, read: Callable[[Inventory], Result]) -> Result:
        """Calls `read` with what the place holds. Nothing may be deleted on its word."""

    def remove(self, choose: Callable[[Inventory], Plan], *, dry_run: bool) -> PruneReport:
        """Carries out the plan that `choose` makes. If the place changes, it may ask again."""

    def pin(self, prefixes: Collection[str]) -> list[str]: ...

    def unpin(self, prefixes: Collection[str]) -> list[str]: ...

    def recheck(
        self, survey: Callable[[Inventory], dict[str, Fault]], remedies: Remedies | None
    ) -> dict[str, Fault]:
        """Surveys it with care. With `remedies` to fill, mends it too. Returns the faults left."""
