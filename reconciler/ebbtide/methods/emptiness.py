"""Removes nodes that run no workload."""

import math

from ebbtide.methods.method import Round
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.pool import NodePool
from ebbtide.model.proposal import Rank
from ebbtide.policy.allowance import allowance, overdrawn_quotas
from ebbtide.policy.blockers import is_empty
from ebbtide.policy.workshop import Solution, Workshop
from ebbtide.scheduling.work import Work


class Emptiness:
    name = "emptiness"
    timeout = math.inf

    async def search(self, round: Round) -> None:
        await round.run(self._search(round))

    def _search(self, round: Round) -> Work[None]:
        state, found = round.state, []
        for pool in list(state.fleet.pools.values()):
            found += yield from self._candidates(round, pool)
        # Pods that are Pending, or on a node that someone else is draining, may need one of these nodes.
        contested = found and (state.occupancy.pending or state.conditions.unsettled())
        workshop = (yield from round.workshop()) if contested else None
        for node in sorted(found, key=lambda node: (-(state.fleet.price(node) or 0), node.name)):
            yield 10
            if overdrawn_quotas(state, [node], ()) or (workshop and not (yield from _spare(workshop, node))):
                continue
            round.offer(Reason.EMPTY, Rank.EMPTY, [node])

    def _candidates(self, round: Round, pool: NodePool) -> Work[list[Node]]:
        state, empty = round.state, []
        for node in list(state.fleet.members(pool.name)):
            yield 2
            if is_empty(state.occupancy.pods_on(node.name)):
                empty.append(node)
        if not empty:
            return []
        allowed = allowance(state, round.settings, pool, Reason.EMPTY)
        round.wake(allowed.changes_at)
        return (yield from round.candidates(empty, Reason.EMPTY)) if allowed.size else []


def _spare(workshop: Workshop, node: Node) -> Work[bool]:
    """Whether the pods that could land on the node have room elsewhere. If so, it is taken off the stage."""
    if not workshop.stage.is_there(node.name):
        return False
    solution = Solution()
    if not workshop.stage.is_untouched(node.name):
        solution = yield from workshop.relocate([node], Reason.EMPTY, launch=False)
    if solution.works:
        yield from workshop.assume([node.name], (), solution.placements)
    return solution.works
