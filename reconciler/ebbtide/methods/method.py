"""The protocol of a method, and what one search is given."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from ebbtide.methods.room import Room
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.outcome import Blocker
from ebbtide.model.proposal import Proposal, Rank
from ebbtide.policy.blockers import blockers
from ebbtide.policy.planner import Planner
from ebbtide.policy.workshop import Solution, Workshop
from ebbtide.ports import Clock
from ebbtide.scheduling.work import Work, in_slices

T = TypeVar("T")


class Outbox(Protocol):
    def submit(self, proposal: Proposal) -> None: ...

    def withdraw(self, proposal: Proposal) -> None: ...

    def waiting(self, method: str) -> Sequence[Proposal]: ...


class Method(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def timeout(self) -> float: ...

    async def search(self, round: "Round") -> None:
        """Offer proposals as they are found: the deadline may cancel the search at any point."""


class Round:
    """One search. It lives outside the deadline's cancel scope, and what was offered through it stands."""

    def __init__(self, method: str, planner: Planner, outbox: Outbox, clock: Clock) -> None:
        self.state, self.settings, self.planner = planner.state, planner.settings, planner
        self.offered: list[Proposal] = []
        self.last_batch = 0
        self.wake_at = math.inf
        """When to search again even if nothing changes."""
        self.waiting = outbox.waiting(method)
        self._queued = {name for proposal in self.waiting for name in proposal.nodes}
        self._method, self._outbox, self._clock = method, outbox, clock

    async def run(self, work: Work[T]) -> T:
        return await in_slices(work, self._clock.breathe)

    def wake(self, at: float | None) -> None:
        if at is not None:
            self.wake_at = min(self.wake_at, at)

    def obstacle(self, node: Node, reason: Reason) -> Work[Blocker | None]:
        """The first thing that keeps the node from being proposed now."""
        yield 20 + 6 * len(self.state.occupancy.pods_on(node.name))
        found: Blocker | None
        if self.state.nodes.get(node.name) is not node:
            self.wake(self.state.now())
            found = Blocker("Changed", "it changed during the search")
        elif node.name in self._queued:
            found = Blocker("Proposed", "it is in the queue")
        elif refused := self.state.setbacks.resting(("proposal", (self._method, node.name))):
            found = Blocker("Refused", refused.cause, until=refused.until)
        else:
            found = next((b for b in blockers(self.state, self.settings, node, reason) if not b.passing), None)
        self.wake(found.until if found else None)
        return found

    def candidates(self, nodes: Iterable[Node], reason: Reason) -> Work[list[Node]]:
        found = []
        for node in list(nodes):
            if (yield from self.obstacle(node, reason)) is None:
                found.append(node)
        return found

    def room(self, reason: Reason) -> Room:
        room = Room(self.state, self.settings, reason, self.waiting)
        self.wake(room.changes_at)
        return room

    def workshop(self, besides: Iterable[str] = ()) -> Work[Workshop]:
        """With this method's waiting proposals taken as done."""
        workshop = yield from self.planner.workshop(besides)
        for proposal in self._outbox.waiting(self._method):
            yield from workshop.assume(proposal.nodes, proposal.replacements, proposal.placements)
        return workshop

    def offer(
        self,
        reason: Reason,
        rank: Rank,
        nodes: Sequence[Node],
        solution: Solution | None = None,
        *,
        detail: str = "",
        pending: tuple[str, ...] = (),
    ) -> Proposal:
        solution = solution or Solution()
        pools = {node.name: next(iter(self.state.fleet.pool_names(node)), "") for node in nodes}
        proposal = Proposal(
            self._method, reason, rank, pools, solution.replacements, solution.placements, detail, pending
        )
        self._outbox.submit(proposal)
        self.offered.append(proposal)
        return proposal

    def retract(self, proposal: Proposal) -> None:
        self._outbox.withdraw(proposal)
        self.offered.remove(proposal)

    def settle(self, workshop: Workshop, proposal: Proposal, room: Room) -> Work[None]:
        """Let the rest of the search take an offered proposal as done."""
        room.take(proposal)
        yield from workshop.assume(proposal.nodes, proposal.replacements, proposal.placements)
