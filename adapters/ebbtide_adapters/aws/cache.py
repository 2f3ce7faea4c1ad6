"""Answers that change seldom."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from ebbtide.ports import Clock

T = TypeVar("T")


class Cache(Generic[T]):
    def __init__(self, clock: Clock, lifetime: float) -> None:
        self._clock = clock
        self._lifetime = lifetime
        self._entries: dict[Hashable, tuple[float, T]] = {}

    async def get(self, key: Hashable, fetch: Callable[[], Awaitable[T]], *, fresh: bool = False) -> T:
        now = self._clock.now()
        self._entries = {known: entry for known, entry in self._entries.items() if entry[0] > now}
        if not fresh and key in self._entries:
            return self._entries[key][1]
        value = await fetch()
        self._entries[key] = now + self._lifetime, value
        return value
