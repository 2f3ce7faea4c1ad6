"""Replaces nodes that have not been Ready for a while, in pools that ask for it."""

import math

from ebbtide.methods.method import Round
from ebbtide.methods.replacing import replace_nodes
from ebbtide.model.budget import Reason
from ebbtide.model.proposal import Rank
from ebbtide.model.units import format_time
from ebbtide.policy.repairs import repair_times


class Repair:
    name = "repair"
    timeout = math.inf

    async def search(self, round: Round) -> None:
        await round.run(round.planner.catch_up())
        due = {}
        for name, at in repair_times(round.state).items():
            if at <= round.state.now():
                due[name] = at, f"it has been due for repair since {format_time(at)}"
            else:
                round.wake(at)
        await round.run(replace_nodes(round, due, Reason.UNHEALTHY, Rank.URGENT))
