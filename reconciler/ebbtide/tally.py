"""One Reconciler's counters and events, and the supervision of its tasks."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NoReturn

import anyio

from ebbtide.events import EventBus

log = logging.getLogger("ebbtide")

_FAILURES_THAT_MEAN_DEAD = 5
_LONGEST_BACKOFF = 300.0


class Tally(EventBus):
    def __init__(self) -> None:
        super().__init__()
        self.commands: Counter[tuple[str, str]] = Counter()
        self.searches: Counter[str] = Counter()
        self.timeouts: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.evictions = 0
        self.saving = 0.0
        self._streaks: Counter[str] = Counter()

    def succeeded(self, task: str) -> None:
        self._streaks.pop(task, None)

    def dead_tasks(self) -> tuple[str, ...]:
        return tuple(task for task, streak in self._streaks.items() if streak >= _FAILURES_THAT_MEAN_DEAD)

    async def supervise(self, name: str, task: Callable[[], Awaitable[object]]) -> NoReturn:
        """Keep a task running. Its failure is logged, counted and retried with backoff, and reaches no other."""
        while True:
            began = anyio.current_time()
            try:
                await task()
                log.error("the task %s ended", name)
            except Exception:
                log.exception("the task %s failed", name)
            if anyio.current_time() - began > _LONGEST_BACKOFF:
                self.succeeded(name)
            self.failures[name] += 1
            self._streaks[name] += 1
            await anyio.sleep(min(2.0 ** min(self._streaks[name], 10), _LONGEST_BACKOFF))
