"""Follows the successors of one node's evicted pods until they are bound."""

from collections.abc import Collection

from ebbtide.execution.calls import Abandon
from ebbtide.model.pod import Owner, Pod
from ebbtide.state.cluster import ClusterState
from ebbtide.state.occupancy import RoomClaim

_STRANDED_AFTER = 5.0
_SUCCESSOR_WAIT = 60.0


class Successors:
    def __init__(self, state: ClusterState, command: str, node: str, resumed_from: float | None) -> None:
        """`resumed_from` is when an earlier process began this drain."""
        self._state, self._command, self._node = state, command, node
        self._absent_since: dict[str, float] = {}
        pending = state.occupancy.pending.values()
        self._inherited = [] if resumed_from is None else [p for p in pending if p.created >= int(resumed_from)]
        """Whom that process evicted is not written down, so any pod that has been waiting since may be a successor."""
        self.stranded = False
        """One has found no node."""

    def awaited(self, stopping: Collection[str], *, doomed: bool) -> list[Owner | None]:
        """The controllers of those that are not yet bound. `stopping` are the UIDs of the pods still on the node.

        Raises Abandon if one stays without a node, unless the node is lost anyway.
        """
        occupancy = self._state.occupancy
        self.stranded = False
        claims = self._state.commitments.open_claims(self._command)
        ours = [claim for claim in claims if claim.displaced and claim.phantom.node == self._node]
        awaited = [claim.phantom.owner for claim in ours if not self._settle(claim, stopping, doomed)]
        self._inherited = [
            pod for pod in map(occupancy.current, self._inherited) if pod and self._is_in_doubt(pod, doomed)
        ]
        return awaited + [pod.owner for pod in self._inherited]

    def _waited_for(self, pod: Pod) -> float:
        now = self._state.now()
        return now - self._absent_since.setdefault(pod.uid, now)

    def _is_in_doubt(self, pod: Pod, doomed: bool) -> bool:
        state = self._state
        if pod.node or not pod.active or pod.owner is None:
            return False
        if any((other.deleted_at or 0.0) > state.now() for other in state.occupancy.pods_of(pod.owner)):
            return True  # while its predecessor stops, that may be what keeps it out
        self.stranded |= pod.unschedulable
        if self._waited_for(pod) < _STRANDED_AFTER or not pod.unschedulable:
            return self._waited_for(pod) < _SUCCESSOR_WAIT
        if not doomed:
            raise Abandon(f"pod {pod.key} is unschedulable")
        state.stranded[pod.owner] = state.now()
        return False

    def _settle(self, claim: RoomClaim, stopping: Collection[str], doomed: bool) -> bool:
        """Ends the claim if no successor is coming, or none is worth waiting for. Returns whether it did."""
        state, pod = self._state, claim.phantom
        before = state.occupancy.current(pod)
        if before and not before.wishes.handover and pod.uid in stopping:
            return False  # while it stops, it may itself be what keeps its successor out
        waited = self._waited_for(pod)
        living = [other for other in state.occupancy.pods_of(pod.owner) if other.active]
        waiting = [other for other in living if not other.node]
        if pod.owner and (stranded := next((other for other in waiting if other.unschedulable), None)):
            self.stranded = True
            if waited < _STRANDED_AFTER:
                return False
            state.stranded[pod.owner] = state.now()
            if not doomed:
                raise Abandon(f"pod {stranded.key} is unschedulable")
        elif waiting or waited < self._patience(pod.owner, len(living)):
            return False
        elif pod.owner:  # its successor may yet come, when its room has gone
            state.stranded[pod.owner] = state.now()
        state.occupancy.release(claim)
        return True

    def _patience(self, owner: Owner | None, living: int) -> float:
        """How long the controller gets to make a successor."""
        if owner is None:
            return 0.0
        controller = self._state.workloads.controllers.get(owner)
        if controller is None:
            return _SUCCESSOR_WAIT if owner.kind == "Job" else _STRANDED_AFTER  # a Job backs off first
        return _SUCCESSOR_WAIT if living < controller.replicas else 0.0
