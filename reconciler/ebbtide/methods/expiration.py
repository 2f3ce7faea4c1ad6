"""Replaces nodes that are older than their pool's `expireAfter`."""

import math

from ebbtide.methods.method import Round
from ebbtide.methods.replacing import replace_nodes
from ebbtide.model.budget import Reason
from ebbtide.model.proposal import Rank


class Expiration:
    name = "expiration"
    timeout = math.inf

    async def search(self, round: Round) -> None:
        await round.run(round.planner.catch_up())
        now, expiries = round.state.now(), round.state.conditions.expiries()
        round.wake(min((expiry for expiry in expiries.values() if expiry > now), default=None))
        due = {name: (expiry, "it is older than expireAfter") for name, expiry in expiries.items() if expiry <= now}
        await round.run(replace_nodes(round, due, Reason.EXPIRED, Rank.EXPIRED))
