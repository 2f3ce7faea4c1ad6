"""Where a running command stands: which of its nodes are still going, and why the others are not."""

from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import anyio

from ebbtide.execution.calls import Abandon
from ebbtide.execution.marks import Mark
from ebbtide.model.errors import InputError
from ebbtide.model.node import Node
from ebbtide.model.outcome import Command
from ebbtide.ports import ClusterError, ProviderError

FAILURES = (Abandon, ClusterError, ProviderError, InputError)
"""What makes a command give nodes back. Anything else is a bug."""


async def together(steps: Iterable[Callable[[], Coroutine[Any, Any, object]]]) -> None:
    """The first failure cancels the other steps, and is raised as it is."""
    try:
        async with anyio.create_task_group() as tasks:
            for step in steps:
                tasks.start_soon(step)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


class Undertaking:
    def __init__(self, command: Command, marks: Sequence[Mark]) -> None:
        self.command = command
        self.marks = {mark.name: mark for mark in marks}
        self.kept: dict[str, Exception] = {}
        """For each node that is to be given back, why."""
        self.failure: Exception | None = None
        """The first thing that went wrong."""
        self.log_fields = {"command": command.id}
        self._scopes: dict[anyio.CancelScope, Collection[str]] = {}

    def going(self) -> dict[str, Node]:
        """The nodes that still have to be emptied, by name."""
        undecided = (mark for mark in self.marks.values() if not mark.emptied and mark.name not in self.kept)
        return {mark.name: node for mark in undecided if (node := mark.node())}

    def has_begun_to_drain(self) -> bool:
        return any(mark.record.drain_since is not None for mark in self.marks.values())

    def give_up(self, names: Iterable[str], cause: Exception) -> None:
        self.failure = self.failure or cause
        for name in names:
            self.kept.setdefault(name, cause)
            for scope, concerned in self._scopes.items():
                if name in concerned:
                    scope.cancel()

    @contextmanager
    def unless_given_up(self, names: Collection[str]) -> Iterator[None]:
        """The block is cancelled when any of these nodes is given up."""
        with anyio.CancelScope() as scope:
            self._scopes[scope] = names
            try:
                yield
            finally:
                del self._scopes[scope]
