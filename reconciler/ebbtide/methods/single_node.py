"""Consolidates one node at a time: deletes it, or replaces it with something cheaper."""

from ebbtide.methods.method import Round
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.proposal import Rank
from ebbtide.policy.blockers import is_empty
from ebbtide.policy.worth import disruption_cost
from ebbtide.scheduling.market import typical_price
from ebbtide.scheduling.work import Work

_REASON = Reason.UNDERUTILIZED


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
        if round.waiting or not (room := round.room(_REASON)):
            return
        ranked: list[tuple[bool, float, str, Node]] = []
        in_flux = {state.fleet.pool_names(node) for node in filter(None, map(state.nodes.get, state.surplus))}
        for node in room.members():
            yield 20
            is_to_be_filled = node.name not in state.surplus and state.fleet.pool_names(node) in in_flux
            if not is_to_be_filled and not is_empty(pods := state.occupancy.pods_on(node.name)):
                promise = (state.fleet.price(node) or typical_price(node.allocatable)) / disruption_cost(pods)
                ranked.append((node.name in self._tried, -promise, node.name, node))
        workshop, served = None, set()
        for *_, node in sorted(ranked):
            yield 2
            pools = state.fleet.pool_names(node)
            if pools in served or not room.has_place_for(node) or (yield from round.obstacle(node, _REASON)):
                continue
            workshop = workshop or (yield from round.workshop())
            round.last_batch = 1
            self._tried.add(node.name)
            if workshop.stage.is_untouched(node.name):
                solution = yield from workshop.consolidate([node], avoiding=state.surplus)
                if solution.works:
                    yield from round.settle(workshop, round.offer(_REASON, Rank.SINGLE_NODE, [node], solution), room)
                    served |= {pools} & in_flux  # it will give way there, so one is enough to keep its turn
