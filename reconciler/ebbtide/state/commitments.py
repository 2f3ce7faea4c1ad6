"""What running commands hold besides room: nodes, shares of budgets, and replacements."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.outcome import Command, Replacement
from ebbtide.model.pod import Pod
from ebbtide.state.occupancy import Occupancy, RoomClaim
from ebbtide.state.topics import Topic, Topics


class Departure(NamedTuple):
    command: str
    reason: Reason
    pool: str
    since: float


@dataclass(slots=True)
class Arrival:
    """A replacement, from its admission to the end of its command."""

    command: str
    replacement: Replacement
    provider_id: str = ""


@dataclass(slots=True)
class Holdings:
    command: Command
    claims: dict[str, RoomClaim] = field(default_factory=dict)


class Commitments:
    def __init__(self, occupancy: Occupancy, topics: Topics) -> None:
        self.running: dict[str, Holdings] = {}
        self.departures: dict[str, Departure] = {}
        """By node."""
        self.arrivals: dict[str, Arrival] = {}
        """By token, which is also the name of its row in the projection until the real node takes over."""
        self._occupancy, self._topics = occupancy, topics

    def begin(self, command: Command, pools: dict[str, str], since: float) -> None:
        """`pools` names the pool of each node that is to leave."""
        self.running[command.id] = Holdings(command)
        layout = self._occupancy.project()
        for node, pool in pools.items():
            self.departures[node] = Departure(command.id, command.reason, pool, since)
            layout.set_leaving(layout.table.row_of[node], True)
        self._topics.notify(Topic.PLANS)

    def expect(self, command: str, replacement: Replacement, node: Node, daemons: Iterable[Pod]) -> None:
        self.arrivals[replacement.name] = Arrival(command, replacement)
        if replacement.name in self._occupancy.nodes:  # a provider may name the node after its token
            return
        layout = self._occupancy.project()
        row = layout.put_node(node)
        for daemon in daemons:
            layout.add(daemon, row)

    def claim(self, command: str, pod: Pod, target: str | None) -> None:
        self.running[command].claims[pod.uid] = self._occupancy.claim(pod, target, command)

    def open_claims(self, command: str) -> list[RoomClaim]:
        claims = self.running[command].claims
        return [claim for uid, claim in claims.items() if self._occupancy.claims.get(uid) is claim]

    def arriving(self) -> dict[str, str]:
        """The provider IDs of the replacements of running commands, each with its command."""
        return {arrival.provider_id: arrival.command for arrival in self.arrivals.values() if arrival.provider_id}

    def arrive(self, token: str, node: str) -> None:
        """The real node takes over the claims on its stand-in."""
        for claim in list(self._occupancy.claims_on(token)):
            self._occupancy.retarget(claim, node if node in self._occupancy.nodes else None)
        self._occupancy.drop_planned(token)
        self._topics.notify(Topic.PLANS)

    def give_back(self, command: str, node: str) -> None:
        """Its pods stay. It keeps its share of the budget until the command has ended."""
        for claim in self.open_claims(command):
            if claim.phantom.node == node:
                self._occupancy.release(claim)
        self._stop_leaving(node)

    def let_go(self, node: str) -> None:
        del self.departures[node]
        self._stop_leaving(node)

    def _stop_leaving(self, node: str) -> None:
        layout = self._occupancy.project()
        if node in layout.table.row_of:
            layout.set_leaving(layout.table.row_of[node], False)
        self._topics.notify(Topic.PLANS)

    def end(self, command: str) -> None:
        for claim in self.open_claims(command):
            self._occupancy.release(claim)
        for node in [node for node, departure in self.departures.items() if departure.command == command]:
            self.let_go(node)
        for token in [token for token, arrival in self.arrivals.items() if arrival.command == command]:
            del self.arrivals[token]
            self._occupancy.drop_planned(token)
        del self.running[command]
        if not self.running:
            self._occupancy.end_projection()
        self._topics.notify(Topic.PLANS)
