"""A group's record of unfinished changes of size.

It is an annotation, written in the same guarded patch as `spec.replicas`. So an entry exists exactly if its change
of size happened, whichever process made it and whether or not that process heard the reply.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import orjson

from ebbtide.model.errors import reading
from ebbtide_adapters.clusterapi import names

_SPENT_KEPT = 32


class Watermark(NamedTuple):
    """Tells later Machines from those that existed, without listing them all and without our own clock."""

    created: str
    """The newest creation time among them."""
    uids: tuple[str, ...]
    """Those of that very second."""

    def precedes(self, created: str, uid: str) -> bool:
        return created >= self.created and uid not in self.uids


@dataclass(frozen=True, slots=True)
class Journal:
    launches: dict[str, Watermark] = field(default_factory=dict)
    """By token, oldest first: the group has grown for it, and it has no provider ID yet."""
    removals: dict[str, str] = field(default_factory=dict)
    """The group has shrunk for these Machine UIDs and withdrawn tokens. A value names a MachineSet to shrink too."""
    spent: tuple[str, ...] = ()
    """The latest tokens that have left `launches`, which must not grow the group again."""

    @classmethod
    def parse(cls, text: str) -> Self:
        with reading(names.JOURNAL):
            entries = orjson.loads(text or "{}")
            launches = entries.get("launches", ())
            return cls(
                {str(token): Watermark(str(created), tuple(uids)) for token, created, uids in launches},
                {str(key): str(owner) for key, owner in entries.get("removals", {}).items()},
                tuple(entries.get("spent", ())),
            )

    def text(self) -> str:
        launches = [(token, *watermark) for token, watermark in self.launches.items()]
        return orjson.dumps({"launches": launches, "removals": self.removals, "spent": self.spent}).decode()

    def with_launch(self, token: str, watermark: Watermark) -> Self:
        return replace(self, launches={**self.launches, token: watermark})

    def without_launch(self, token: str) -> Self:
        if token not in self.launches:
            return self
        launches = {other: watermark for other, watermark in self.launches.items() if other != token}
        return replace(self, launches=launches, spent=(*self.spent, token)[-_SPENT_KEPT:])

    def with_removal(self, key: str, machine_set: str) -> Self:
        return replace(self, removals={**self.removals, key: machine_set})
