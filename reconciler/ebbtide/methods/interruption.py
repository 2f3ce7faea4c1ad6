"""Drains nodes that the cloud is about to take away."""

import math

from ebbtide.methods.method import Round
from ebbtide.methods.replacing import replace_nodes
from ebbtide.model.budget import Reason
from ebbtide.model.proposal import Rank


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
        await round.run(replace_nodes(round, due, Reason.INTERRUPTED, Rank.URGENT))
