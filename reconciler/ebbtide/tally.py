"""One Reconciler's counters and events, and the supervision of its tasks."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from ebbtide.events import Event

log = logging.getLogger("ebbtide")

_FAILURES_THAT_MEAN_DEAD = 5
_LONGEST_BACKOFF = 300.0
_RECOVERED_AFTER = 300.0


class Tally:
    def __init__(self) -> None:
        self.commands: Counter[tuple[str, str]] = Counter()
        self.searches: Counter[str] = Counter()
        self.timeouts: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.evictions = 0
        self.saving = 0.0
        self.dropped = 0
        """Events for which a subscriber had no room."""
        self._streaks: Counter[str] = Counter()
        self._subscribers: list[MemoryObjectSendStream[Event]] = []

    @contextmanager
    def subscribe(self, buffer: int) -> Iterator[MemoryObjectReceiveStream[Event]]:
        send, receive = anyio.create_memory_object_stream[Event](buffer)
        with send, receive:
            self._subscribers.append(send)
            try:
                yield receive
            finally:
                self._subscribers.remove(send)

    def publish(self, event: Event) -> None:
        for subscriber in self._subscribers:
            try:
                subscriber.send_nowait(event)
            except (anyio.WouldBlock, anyio.BrokenResourceError):
                self.dropped += 1

    def succeeded(self, task: str) -> None:
        self._streaks.pop(task, None)

    def dead_tasks(self) -> tuple[str, ...]:
        return tuple(task for task, streak in self._streaks.items() if streak >= _FAILURES_THAT_MEAN_DEAD)

    async def supervise(self, name: str, task: Callable[[], Awaitable[object]]) -> NoReturn:
        """Keep a task running. Its failure is logged, counted and retried with backoff, and reaches no other."""
        try:
            while True:
                await self._run_until_it_fails(name, task)
                self.failures[name] += 1
                self._streaks[name] += 1
                await anyio.sleep(min(2.0 ** min(self._streaks[name], 10), _LONGEST_BACKOFF))
        finally:
            del self._streaks[name]  # a task that is no longer wanted, as on a standby, is not dead

    async def _run_until_it_fails(self, name: str, task: Callable[[], Awaitable[object]]) -> None:
        # Some tasks, such as watches, have no moment of success to report: for them, lasting is success.
        recovery = asyncio.get_running_loop().call_later(_RECOVERED_AFTER, self.succeeded, name)
        try:
            await task()
            log.error("the task %s ended", name)
        except Exception:
            log.exception("the task %s failed", name)
        finally:
            recovery.cancel()
