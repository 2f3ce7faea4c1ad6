"""Consolidates one node at a time: deletes it, or replaces it with something cheaper."""

from ebbtide.methods.method import Round
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.proposal import Rank
from ebbtide.policy.blockers import is_empty
from ebbtide.policy.worth import disruption_cost
from ebbtide.scheduling.market import typical_price
from ebbtide.scheduling.work import Work


class SingleNode:
    name = "single-node"

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._tried: set[str] = set()
        """What searches that ran out of time have looked at. The next one starts with the others."""

    async def search(self, round: Round) -> None:
        await round.run(self._search(round))
        self._tried.clear()

    def _search(self, round: Round) -> Work[None]:
        state = round.state
        if round.waiting or not (room := round.room(Reason.UNDERUTILIZED)):
            return
        ranked: list[tuple[bool, bool, float, str, Node]] = []
        for node in room.members():
            yield 20
            if not is_empty(pods := state.occupancy.pods_on(node.name)):
                promise = (state.fleet.price(node) or typical_price(node.allocatable)) / disruption_cost(pods)
                ranked.append((node.name in self._tried, node.name not in state.surplus, -promise, node.name, node))
        workshop = None
        for *_, node in sorted(ranked):
            if not room.has_place_for(node) or (yield from round.obstacle(node, Reason.UNDERUTILIZED)):
                continue
            workshop = workshop or (yield from round.workshop())
            round.last_batch = 1
            self._tried.add(node.name)
            if workshop.stage.is_untouched(node.name):
                solution = yield from workshop.consolidate([node])
                if solution.works:
                    proposal = round.offer(Reason.UNDERUTILIZED, Rank.SINGLE_NODE, [node], solution)
                    yield from round.settle(workshop, proposal, room)
