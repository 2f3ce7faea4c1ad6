"""Disruption budgets: how many nodes may be leaving, and when."""

import math
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from zoneinfo import ZoneInfo

from cronsim import CronSim


class Reason(StrEnum):
    EMPTY = "Empty"
    DRIFTED = "Drifted"
    EXPIRED = "Expired"
    UNDERUTILIZED = "Underutilized"
    UNHEALTHY = "Unhealthy"
    INTERRUPTED = "Interrupted"
    PENDING = "Pending"
    """Pods wait for a node; none leaves."""


BUDGETED = (Reason.EMPTY, Reason.DRIFTED, Reason.EXPIRED, Reason.UNDERUTILIZED)


@dataclass(frozen=True, slots=True)
class Window:
    """Open during [hit, hit + duration) for every hit of a five-field cron expression."""

    cron: str
    duration: float
    time_zone: str = "UTC"

    def _first_hit_after(self, moment: float) -> float:
        hit = next(CronSim(self.cron, datetime.fromtimestamp(moment, ZoneInfo(self.time_zone))), None)
        return hit.timestamp() if hit else math.inf

    def is_open(self, now: float) -> bool:
        return self._first_hit_after(now - self.duration) <= now

    def next_change(self, now: float) -> float:
        """The next moment at which `is_open` may give another answer."""
        hit = self._first_hit_after(now - self.duration)
        return hit + self.duration if hit <= now else hit


@dataclass(frozen=True, slots=True)
class Budget:
    nodes: int = 10
    percent: bool = True
    reasons: frozenset[Reason] | None = None
    """None caps all reasons together."""
    window: Window | None = None
    allow_only: bool = False
    """`mode: Allow`: outside the window nothing may start, unless another such window is open for the reason."""
    per: float | None = None
    """A rate: `nodes` caps how many started to leave in this many seconds, not how many are leaving."""

    def covers(self, reason: Reason) -> bool:
        return self.reasons is None or reason in self.reasons

    def size(self, total: int) -> int:
        return -(-total * self.nodes // 100) if self.percent else self.nodes

    def __str__(self) -> str:
        amount = f"{self.nodes}{'%' if self.percent else ''}"
        reasons = "" if self.reasons is None else f" for {', '.join(sorted(self.reasons))}"
        if self.window is None:
            return amount + reasons
        return f"{amount}{reasons} {'only ' if self.allow_only else ''}on schedule {self.window.cron!r}"
