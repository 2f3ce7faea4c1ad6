"""Drains nodes that the cloud is about to take away."""

import math
from collections.abc import Collection
from functools import partial

from ebbtide.methods.method import Round
from ebbtide.methods.replacing import replace_nodes
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.proposal import Rank
from ebbtide.policy.notices import most_at_once


class Interruption:
    name = "interruption"
    timeout = math.inf

    async def search(self, round: Round) -> None:
        fleet = round.state.fleet
        due = {
            node.name: (notice.deadline or math.inf, notice.detail)
            for notice in fleet.interruptions.values()
            for node in fleet.nodes_of(notice.provider_id)
        }
        doomed = {name: notice for name, notice in due.items() if notice[0] < math.inf}
        at_risk = {name: notice for name, notice in due.items() if name not in doomed}
        await round.run(replace_nodes(round, doomed, Reason.INTERRUPTED, Rank.URGENT))
        has_turn = partial(_has_turn, round, at_risk)
        await round.run(replace_nodes(round, at_risk, Reason.INTERRUPTED, Rank.URGENT, has_turn=has_turn))


def _has_turn(round: Round, at_risk: Collection[str], node: Node) -> bool:
    """A recommendation may come for a whole pool at once, and nothing is lost by following it a few nodes at a time."""
    state, pool = round.state, round.state.fleet.pool_of(node)
    going = {name: departure.pool for name, departure in state.commitments.departures.items()}
    for proposal in (*round.waiting, *round.offered):
        going.update(proposal.nodes)
    return pool is not None and sum(going.get(name) == pool.name for name in at_risk) < most_at_once(state, pool)
