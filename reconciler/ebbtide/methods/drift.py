"""Replaces nodes that no longer match their pool. It takes the empty ones itself, and takes them first."""

import math

from ebbtide.methods.method import Round
from ebbtide.methods.replacing import replace_nodes
from ebbtide.model.budget import Reason
from ebbtide.model.proposal import Rank


class Drift:
    name = "drift"
    timeout = math.inf

    async def search(self, round: Round) -> None:
        await round.run(round.planner.catch_up())
        due = dict(round.state.conditions.drifted())
        await round.run(replace_nodes(round, due, Reason.DRIFTED, Rank.DRIFTED, rank_if_empty=Rank.DRIFTED_AND_EMPTY))
