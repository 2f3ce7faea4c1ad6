"""Removes nodes that run no workload."""

import math

from ebbtide.methods.method import Round
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.proposal import Rank
from ebbtide.policy.allowance import allowance, overdrawn_quotas
from ebbtide.policy.blockers import is_empty
from ebbtide.scheduling.work import Work


class Emptiness:
    name = "emptiness"
    timeout = math.inf

    async def search(self, round: Round) -> None:
        await round.run(self._search(round))

    def _search(self, round: Round) -> Work[None]:
        state = round.state
        for pool in list(state.fleet.pools.values()):
            empty: list[Node] = []
            for node in list(state.fleet.members(pool.name)):
                yield 2
                if is_empty(state.occupancy.pods_on(node.name)):
                    empty.append(node)
            if not empty:
                continue
            allowed = allowance(state, round.settings, pool, Reason.EMPTY)
            round.wake(allowed.changes_at)
            if allowed.size:
                candidates = yield from round.candidates(empty, Reason.EMPTY)
                for node in sorted(candidates, key=lambda node: (-(state.fleet.price(node) or 0), node.name)):
                    yield 10
                    if not overdrawn_quotas(state, [node], ()):
                        round.offer(Reason.EMPTY, Rank.EMPTY, [node])
