"""Launches nodes for Pending pods: always for those that we displaced, and for any with `scale_up`."""

import math

from ebbtide.methods.method import Round
from ebbtide.methods.room import MOST_PODS
from ebbtide.model.budget import Reason
from ebbtide.model.pod import Pod
from ebbtide.model.proposal import Rank
from ebbtide.policy.blockers import pause_of
from ebbtide.scheduling.rehearsal import Move, in_eviction_order
from ebbtide.scheduling.work import Work
from ebbtide.state.conditions import Health

_PATIENCE = 5.0
"""A pod gets this long to be bound, and its siblings to show up, before a node is launched for it."""
_SUCCESSOR_COMES_WITHIN = 900.0


class ScaleUp:
    name = "scale-up"
    timeout = math.inf

    async def search(self, round: Round) -> None:
        await round.run(self._search(round))

    def _search(self, round: Round) -> Work[None]:
        state = round.state
        pods = self._wanting(round)
        if not pods or round.waiting or pause_of(state, None, Reason.PENDING) or self._capacity_is_coming(round):
            return
        if refused := state.setbacks.resting(("proposal", (self.name, ""))):
            round.wake(refused.until)
            return
        workshop = yield from round.workshop(besides=[pod.key for pod in pods])
        moves = in_eviction_order(Move(pod, None) for pod in pods)
        workshop.stage.reopen(state.conditions.outdated())  # better there than Pending, if a pod fits
        while moves:
            batch = moves[:MOST_PODS]
            solution = yield from workshop.relocate([], Reason.PENDING, moves=batch)
            if solution.replacements and solution.placements and solution.objection is None:
                round.offer(Reason.PENDING, Rank.URGENT, [], solution, pending=tuple(solution.placements))
                return
            moves = moves[MOST_PODS:]
        round.wake(state.setbacks.next_end())

    def _wanting(self, round: Round) -> list[Pod]:
        state, found = round.state, []
        overdue = [owner for owner, since in state.stranded.items() if since + _SUCCESSOR_COMES_WITHIN < state.now()]
        for owner in [owner for owner in overdue if all(pod.node for pod in state.occupancy.pods_of(owner))]:
            del state.stranded[owner]
        for pod in state.occupancy.pending.values():
            ours = round.settings.scale_up or pod.owner in state.stranded
            claimed = pod.uid in state.occupancy.claims or (pod.owner and state.occupancy.is_displacing(pod.owner))
            if ours and pod.unschedulable and not (claimed or pod.nominated or pod.shape.unmodelled):
                if pod.created + _PATIENCE <= state.now():
                    found.append(pod)
                else:
                    round.wake(pod.created + _PATIENCE)
        return found

    def _capacity_is_coming(self, round: Round) -> bool:
        """Whether a launch that no command knows of, such as one from before a restart, is still booting."""
        state, coming = round.state, False
        for token, instance in state.fleet.launches.items():
            nodes = state.fleet.nodes_of(instance.provider_id)
            young = state.now() - round.settings.launch_timeout
            booting = all(state.conditions.health(n) is Health.BOOTING and (n.created or 0.0) > young for n in nodes)
            coming |= booting and not instance.terminating and token not in state.commitments.arrivals
        if coming:
            round.wake(state.now() + 30)
        return coming
