"""The one way out for workload pods: paces evictions across all commands, hardest pods first."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from random import Random
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup

from ebbtide.events import PodEvicted
from ebbtide.execution.calls import Api
from ebbtide.execution.handover import detach, is_relieved
from ebbtide.execution.landing import Clearance, Landing
from ebbtide.model import keys
from ebbtide.model.kinds import POD
from ebbtide.model.outcome import Command
from ebbtide.model.pod import Pod
from ebbtide.policy.availability import shortfall, surges
from ebbtide.policy.blockers import pause_of, staleness
from ebbtide.policy.drain_groups import drain_group, grace_for
from ebbtide.policy.pod_blockers import binding_pdbs, protections
from ebbtide.policy.stage import closed_nodes
from ebbtide.ports import Clock, Cluster, ClusterError, ClusterUnavailable, Conflict, NotFound
from ebbtide.scheduling.rehearsal import hardness
from ebbtide.scheduling.work import Work, in_slices
from ebbtide.settings import Settings
from ebbtide.state.cluster import ClusterState
from ebbtide.state.topics import Topic
from ebbtide.tally import Tally

log = logging.getLogger("ebbtide.execution")

_Call = Callable[[Cluster], Awaitable[None]]

_MOST_IN_THE_AIR = 24
_COALESCING = 0.02
_LOOK_AGAIN = 0.3
_LONGEST_YIELD = 90.0
_PROMPT_CONTROLLERS = {"ReplicaSet": 10.0, "ReplicationController": 10.0, "StatefulSet": 0.0}
"""How long a successor's binding is awaited before other pods go. A StatefulSet's comes only after the pod stops."""
_OTHER_CONTROLLERS = 2.0


@dataclass(slots=True, eq=False)
class Ticket:
    """One node's leave to evict. Its drain sets what may go; the gate reports back what cannot."""

    command: Command
    node: str
    deadline: float | None
    """From this, less its grace period, a pod is deleted whatever protects it."""
    doomed: bool
    turn: float = -math.inf
    """The highest priority group that may go."""
    halted: bool = False
    homeless: set[str] = field(default_factory=set)
    progress: float = 0.0
    refusal: str = ""


@dataclass(slots=True, eq=False)
class _Request:
    pod: Pod
    ticket: Ticket
    since: float
    not_before: float = 0.0
    sending: bool = False
    done: bool = False
    detached: bool = False
    failures: int = 0


class Gate:
    def __init__(self, state: ClusterState, settings: Settings, api: Api, clock: Clock, tally: Tally, chance: Random):
        self._state, self._settings, self._api, self._clock, self._tally = state, settings, api, clock, tally
        self._landing = Landing(state, chance)
        self._requests: dict[str, _Request] = {}
        self._order: list[_Request] = []
        self._unseen: dict[str, Pod] = {}
        """Pods that may have been evicted, while the watch has yet to show it."""
        self.held_until = 0.0
        """Set while taints that steer pods are being written."""

    @contextmanager
    def admitting(self, ticket: Ticket) -> Iterator[None]:
        try:
            yield
        finally:
            self._requests = {uid: r for uid, r in self._requests.items() if r.ticket is not ticket}
            self._order = []

    def enqueue(self, ticket: Ticket, pod: Pod) -> None:
        if pod.uid not in self._requests:
            self._requests[pod.uid] = _Request(pod, ticket, self._clock.now())
            self._order = []
            self._state.topics.notify()

    async def run(self) -> NoReturn:
        topics = self._state.topics
        async with anyio.create_task_group() as calls:
            while True:
                await topics.until(lambda: self._requests, Topic.ANYTHING)
                seen = topics.versions[Topic.ANYTHING]
                await in_slices(self._pass(calls), self._clock.breathe)
                self._tally.succeeded("evictions")
                await topics.changed(Topic.ANYTHING, seen, _LOOK_AGAIN)
                await anyio.sleep(_COALESCING)
        raise AssertionError

    def _pass(self, calls: TaskGroup) -> Work[None]:
        state, landing = self._state, self._landing
        if self._clock.now() < self.held_until:
            return
        self._order = self._order or sorted(self._requests.values(), key=lambda r: hardness(r.pod.shape), reverse=True)
        self._unseen = {
            uid: pod for uid, pod in self._unseen.items() if uid in self._requests and self._is_still_there(pod)
        }
        closed: set[str] | None = None
        for request in self._order:
            yield 1
            now = self._clock.now()
            if request.sending or request.done or now < request.not_before or request.pod.uid not in self._requests:
                continue
            pod = state.occupancy.current(request.pod)
            if pod is None or not pod.active:
                del self._requests[request.pod.uid]
                self._order = []
                continue
            yield 40
            if closed is None:
                closed = closed_nodes(state)
                landing.mend(closed)
                yield 100
            landing.forget_landed()
            clearance = self._consider(request, closed, calls)
            if clearance is Clearance.CROWDED:  # easier pods wait too, or they would never let it through
                return
            if clearance is not Clearance.GO:
                request.not_before = now + _LOOK_AGAIN * (1 if clearance is None else 3)
            yield 0 if clearance is None else 300

    def _is_still_there(self, pod: Pod) -> bool:
        now = self._state.occupancy.current(pod)
        return now is not None and now.active

    def _consider(self, request: _Request, closed: set[str], calls: TaskGroup) -> Clearance | None:
        """Send the pod on its way if it may go. None means that something other than room holds it."""
        state, ticket, now = self._state, request.ticket, self._clock.now()
        pod, node = state.occupancy.current(request.pod), state.nodes.get(ticket.node)
        if pod is None or not pod.active or node is None or not node.taint(keys.DISRUPTED):
            return None
        if pause_of(state, state.fleet.pool_of(node), ticket.command.reason):
            return None
        if not ticket.doomed and any(staleness(state, [pod], ticket.command.reason, cluster_only=True)):
            return None
        grace = grace_for(self._settings, pod)
        overdue = ticket.deadline is not None and now >= ticket.deadline - grace
        surging = not overdue and not ticket.doomed and surges(state, pod)
        may_go = self._may_go(request, pod, surging) and not (overdue and request.failures)
        if not (may_go or overdue):
            return None
        if pod.owner and not request.detached and not pod.wishes.handover and not (overdue and ticket.doomed):
            clearance = self._clear(request, pod, closed, surging=surging)
            if clearance is not Clearance.GO:
                return clearance
        if ticket.deadline is not None:
            grace = min(grace, max(1, int(ticket.deadline - now)))
        request.sending = True
        if surging and not request.detached:
            calls.start_soon(self._send, request, lambda cluster: detach(cluster, pod, now), True)
            return Clearance.GO
        self._unseen[pod.uid] = pod
        call = _eviction(pod, grace) if may_go else _deletion(pod, max(1, grace))
        calls.start_soon(self._send, request, call, False)
        return Clearance.GO

    def _may_go(self, request: _Request, pod: Pod, surging: bool) -> bool:
        state, ticket = self._state, request.ticket
        if drain_group(self._settings, pod)[0] > ticket.turn or any(protections(state, self._settings, pod)):
            return False
        if request.detached or pod.wishes.handover:
            return is_relieved(state, pod)
        if ticket.halted or (
            ticket.homeless
            and pod.uid not in ticket.homeless
            and not ticket.doomed
            and not pod.shape.sociable
            and self._hopeless(ticket)
        ):
            return False
        if surging or pod.owner is None:
            return True
        if any(other.unschedulable for other in state.occupancy.pods_of(pod.owner)) and state.occupancy.is_displacing(
            pod.owner
        ):
            return False
        unseen = [other for other in self._unseen.values() if other.uid != pod.uid and self._is_still_there(other)]
        if pdbs := binding_pdbs(state, pod):
            taken = sum(pdbs[0] in binding_pdbs(state, other) for other in unseen if other.ready)
            ticket.refusal = f"PodDisruptionBudget {pdbs[0].key} holds pod {pod.key}"
            return pdbs[0].waives(pod) or pdbs[0].allowed > taken
        short = shortfall(state, self._settings, pod.owner)
        ticket.refusal = f"pod {pod.key} waits for the other pods of {pod.owner} to be Ready"
        return short.down + sum(other.owner == pod.owner for other in unseen) < short.limit

    def _hopeless(self, ticket: Ticket) -> bool:
        """A pod without room stops its node's drain, unless it may only be waiting for another to move first."""
        return any(not self._requests[uid].pod.shape.sociable for uid in ticket.homeless if uid in self._requests)

    def _clear(self, request: _Request, pod: Pod, closed: set[str], *, surging: bool) -> Clearance:
        ticket, now, claim = request.ticket, self._clock.now(), self._state.occupancy.claims.get(pod.uid)
        if claim is None or pod.owner is None:
            return Clearance.NO_ROOM
        self._landing.flights.pop(pod.uid, None)
        if len(self._landing.flights) >= _MOST_IN_THE_AIR:
            return Clearance.CROWDED
        clearance = self._landing.clear(
            pod,
            claim,
            () if ticket.doomed else closed,
            overlaps=surging,
            patient=now < request.since + _LONGEST_YIELD and not ticket.doomed,
            until=now + _PROMPT_CONTROLLERS.get(pod.owner.kind, _OTHER_CONTROLLERS),
        )
        if clearance is Clearance.NO_ROOM:
            ticket.homeless.add(pod.uid)
            ticket.refusal = f"no node has room for pod {pod.key}"
        elif clearance is not Clearance.CROWDED:
            ticket.homeless.discard(pod.uid)
        return clearance

    async def _send(self, request: _Request, call: _Call, detaching: bool) -> None:
        pod, ticket = request.pod, request.ticket
        try:
            await self._api.once(call)
        except (NotFound, Conflict):
            request.done = True
        except ClusterError as error:
            request.failures += 1
            request.not_before = self._clock.now() + self._api.retrier.backoff(request.failures)
            ticket.refusal = f"pod {pod.key} cannot be evicted: {error}"
            if not isinstance(error, ClusterUnavailable):
                self._unseen.pop(pod.uid, None)
                self._landing.flights.pop(pod.uid, None)
        else:
            request.detached, request.done, request.failures = detaching, not detaching, 0
            ticket.progress = self._clock.now()
            if not detaching:
                self._tally.evictions += 1
                self._tally.publish(PodEvicted(ticket.command, ticket.node, pod.key, pod.uid, daemon=False))
                log.debug("evicted %s", pod.key, extra={"command": ticket.command.id, "node": ticket.node})
        request.sending = False
        self._state.topics.notify()


def _eviction(pod: Pod, grace: int) -> _Call:
    return lambda cluster: cluster.evict(pod.shape.namespace, pod.name, uid=pod.uid, grace=grace)


def _deletion(pod: Pod, grace: int) -> _Call:
    return lambda cluster: cluster.delete(POD, pod.name, namespace=pod.shape.namespace, uid=pod.uid, grace=grace)
