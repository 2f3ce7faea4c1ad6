"""Dictionaries that fork cheaply: both sides share the data until one of them writes."""

from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, Generic, Self, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
M = TypeVar("M", bound=Hashable)

_NOTHING: Mapping[Any, int] = MappingProxyType({})


class SharedDict(Generic[K, V]):
    __slots__ = ("_mine", "data")

    def __init__(self) -> None:
        self.data: dict[K, V] = {}
        """Read it freely; write only through `put`."""
        self._mine = True

    def fork(self) -> Self:
        twin = type(self)()
        twin.data = self.data
        twin._mine = self._mine = False
        return twin

    def put(self, key: K, value: V | None) -> None:
        """Set the key, or remove it with None."""
        if not self._mine:
            self.data, self._mine = self.data.copy(), True
        if value is None:
            self.data.pop(key, None)
        else:
            self.data[key] = value


class SharedCounts(Generic[K, M]):
    """For each key, how often each member was added. Only the keys written since a fork are copied."""

    __slots__ = ("_counts", "_written")

    def __init__(self) -> None:
        self._counts: SharedDict[K, dict[M, int]] = SharedDict()
        self._written: set[K] = set()

    def fork(self) -> Self:
        twin = type(self)()
        twin._counts = self._counts.fork()
        self._written = set()
        return twin

    def __getitem__(self, key: K) -> Mapping[M, int]:
        return self._counts.data.get(key, _NOTHING)

    def add(self, key: K, member: M, change: int) -> int:
        """Returns how many members the key has afterwards."""
        if key in self._written:
            counts = self._counts.data[key]
        else:
            counts = dict(self[key])
            self._counts.put(key, counts)
            self._written.add(key)
        if total := counts.get(member, 0) + change:
            counts[member] = total
        else:
            del counts[member]
            if not counts:
                self._counts.put(key, None)
                self._written.remove(key)
        return len(counts)
