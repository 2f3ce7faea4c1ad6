"""Typed events, and their delivery to subscribers that may be slow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from ebbtide.model.outcome import Blocker, Command, Plan


@dataclass(frozen=True, slots=True)
class CommandStarted:
    command: Command


@dataclass(frozen=True, slots=True)
class CommandFinished:
    command: Command


@dataclass(frozen=True, slots=True)
class CommandRolledBack:
    command: Command
    cause: str


@dataclass(frozen=True, slots=True)
class NodeLaunched:
    """A replacement is Ready."""

    command: Command
    node: str


@dataclass(frozen=True, slots=True)
class PodEvicted:
    command: Command
    node: str
    pod: str
    """`namespace/name`."""
    uid: str
    daemon: bool


@dataclass(frozen=True, slots=True)
class NodeTerminated:
    command: Command
    node: str


@dataclass(frozen=True, slots=True)
class NodeHeld:
    """The main reason why a node stays has changed."""

    node: str
    blocker: Blocker


@dataclass(frozen=True, slots=True)
class SearchTimedOut:
    method: str
    proposals: int
    """How many it had found in time."""
    last_batch: int
    """How many nodes it was considering."""


@dataclass(frozen=True, slots=True)
class DriftPaused:
    pool: str
    cause: str


@dataclass(frozen=True, slots=True)
class Planned:
    """What a dry run would have started."""

    plan: Plan


Event = (
    CommandStarted
    | CommandFinished
    | CommandRolledBack
    | NodeLaunched
    | PodEvicted
    | NodeTerminated
    | NodeHeld
    | SearchTimedOut
    | DriftPaused
    | Planned
)


class EventBus:
    def __init__(self) -> None:
        self._subscribers: list[MemoryObjectSendStream[Event]] = []
        self.dropped = 0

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
