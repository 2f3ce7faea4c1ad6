"""Empties one node, group by group, and sees that its pods were placed."""

import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

import anyio

from ebbtide.execution.calls import Abandon
from ebbtide.execution.daemons import evict_and_await, fire_and_forget
from ebbtide.execution.gate import Ticket
from ebbtide.execution.handover import is_relieved
from ebbtide.execution.tools import Tools
from ebbtide.model import keys
from ebbtide.model.budget import Reason
from ebbtide.model.kinds import POD
from ebbtide.model.outcome import Command
from ebbtide.model.pod import Pod, Role
from ebbtide.model.record import Record, read_handover
from ebbtide.model.units import format_duration
from ebbtide.policy.blockers import CONSOLIDATING, has_hard_limit, is_doomed, is_empty, opt_outs, pause_of
from ebbtide.policy.drain_groups import daemon_is_evicted, drain_group
from ebbtide.policy.pod_blockers import OUTLASTED, protections
from ebbtide.ports import Conflict, NotFound
from ebbtide.state.occupancy import RoomClaim

TICK = 1.0
_STUCK_AFTER = 60.0
"""A pod still there this long after its grace period, held by a finalizer or a dead kubelet, is not waited for."""
_STRANDED_AFTER = 5.0
_SUCCESSOR_WAIT = 60.0
_DELETION_DELAY = 120.0


class Drain:
    def __init__(
        self, tools: Tools, command: Command, name: str, record: Record, note_progress: Callable[[], Awaitable[None]]
    ) -> None:
        state = tools.state
        self._tools, self._state, self._command, self._name = tools, state, command, name
        self._note_progress, self._began = note_progress, record.drain_since or state.now()
        node = state.nodes[name]
        self._pool = state.fleet.pool_of(node)
        limit = self._pool.termination_grace_period if self._pool else None
        self._ends = math.inf if limit is None else self._began + limit
        doomed = is_doomed(state, node, command.reason)
        if doomed:
            self._ends = min(self._ends, state.fleet.interruptions[node.provider_id].deadline or math.inf)
        forced = doomed or has_hard_limit(self._pool, command.reason)
        self._noted = record.progress or self._began
        self.ticket = Ticket(command, name, self._ends if forced else None, doomed, progress=self._noted)
        self._absent_since: dict[str, float] = {}

    async def run(self) -> None:
        """Raises Abandon if the node must be given back."""
        tools, settings = self._tools, self._tools.settings
        pods = await tools.read_pods(self._name)
        self._check_pods(pods)
        empty = is_empty(pods)
        await self._hurry(pods)
        # A daemon that its controller has recreated since the drain began was evicted already, before a restart.
        began = self._began + 1 if self._state.now() - self._began > 2 else math.inf
        daemons = [p for p in pods if p.role is Role.DAEMON and p.active and p.created <= began]
        daemons = [pod for pod in daemons if daemon_is_evicted(settings, pod, empty=empty)]
        turns = sorted({drain_group(settings, pod)[0] for pod in pods}) if not empty else []
        with tools.gate.admitting(self.ticket):
            for turn in turns[:-1]:
                await self._empty_up_to(turn)
                await self._evict_daemons([pod for pod in daemons if drain_group(settings, pod)[0] == turn], empty)
            await self._empty_for_certain(pods)
            await self._evict_daemons([p for p in daemons if empty or drain_group(settings, p)[0] == turns[-1]], empty)
            if await self._linger() or (daemons and not empty):
                await self._empty_for_certain()

    async def _empty_for_certain(self, known: list[Pod] | None = None) -> None:
        while True:
            await self._empty_up_to(math.inf)
            pods = (
                known if known is not None and not self._remaining(known) else await self._tools.read_pods(self._name)
            )
            if not self._remaining(pods):
                return
            known = None
            self._check_pods(pods)
            await anyio.sleep(TICK)  # the watch has yet to show them

    async def _evict_daemons(self, daemons: list[Pod], empty: bool) -> None:
        if self._tools.settings.drain_priority_config and not empty:
            with anyio.move_on_after(max(self._ends - self._state.now(), TICK)):
                await evict_and_await(self._tools, self._command, self._name, daemons)
        else:
            await fire_and_forget(self._tools, self._command, daemons)

    def _remaining(self, pods: Collection[Pod], turn: float = math.inf) -> list[Pod]:
        """The workload pods that are still awaited."""
        settings, stuck = self._tools.settings, self._state.now() - _STUCK_AFTER
        return [
            pod
            for pod in pods
            if pod.role is Role.WORKLOAD
            and not pod.terminal
            and (pod.deleted_at is None or pod.deleted_at > stuck)
            and drain_group(settings, pod)[0] <= turn
        ]

    async def _empty_up_to(self, turn: float) -> None:
        """Until the pods of this and lower groups have stopped and their successors are bound."""
        state, ticket, checked = self._state, self.ticket, -math.inf
        ticket.turn = turn
        while True:
            pods = state.occupancy.pods_on(self._name)
            if state.now() - checked >= TICK / 2:
                checked = state.now()
                self._check_pods(pods)
                self._enqueue(pods)
                await self._check_progress(list(pods))
            placed = self._successors_are_placed()
            if placed and not self._remaining(state.occupancy.pods_on(self._name), turn) and not self._paused():
                return
            await state.topics.wait(self._name, timeout=TICK)

    def _paused(self) -> bool:
        return pause_of(self._state, self._pool, self._command.reason) is not None

    def _enqueue(self, pods: Collection[Pod]) -> None:
        for pod in pods:
            if pod.role is Role.WORKLOAD and pod.active:
                if pod.uid not in self._state.occupancy.claims and not pod.wishes.handover:
                    self._state.commitments.claim(self._command.id, pod, None)
                self._tools.gate.enqueue(self.ticket, pod)

    def _check_pods(self, pods: Collection[Pod]) -> None:
        """Something may have been bound just before the taint, or been annotated since."""
        state, node = self._state, self._state.nodes.get(self._name)
        if self.ticket.doomed:
            return
        if self._command.reason is Reason.EMPTY and not is_empty(pods):
            raise Abandon("it is no longer empty", retry_soon=True)
        for error in state.unreadable.get(f"node/{self._name}", {}).values():
            raise Abandon(str(error))
        found = [blocker for pod in pods if pod.active for blocker in protections(state, self._tools.settings, pod)]
        for blocker in [b for b in found if self.ticket.deadline is None or b.code not in OUTLASTED]:
            raise Abandon(blocker.detail, retry_soon=True)
        for blocker in opt_outs(node) if node else ():
            raise Abandon(blocker.detail, retry_soon=True)

    async def _check_progress(self, pods: Collection[Pod]) -> None:
        state, settings, ticket, now = self._state, self._tools.settings, self.ticket, self._state.now()
        for pod in pods:
            handover = read_handover(pod.wishes.handover) if pod.active and ticket.deadline is None else None
            if handover and now > handover.since + settings.surge_timeout and not is_relieved(state, pod):
                cause = f"the successor of pod {pod.key} was not Ready within {format_duration(settings.surge_timeout)}"
                await self._blame_the_template(cause)
                raise Abandon(cause)
        remaining = self._remaining(pods)
        if any(not pod.active for pod in remaining):
            ticket.progress = now
        if ticket.progress - self._noted > settings.drain_timeout / 10:
            self._noted = ticket.progress
            await self._note_progress()
        if self._command.reason in CONSOLIDATING and now > self._ends and any(pod.active for pod in remaining):
            raise Abandon(f"terminationGracePeriod is over: {ticket.refusal}")
        if now > ticket.progress + settings.drain_timeout and not (ticket.deadline and now < ticket.deadline):
            cause = "it is paused" if self._paused() else ticket.refusal or "successors were not bound"
            raise Abandon(f"the drain made no progress for {format_duration(settings.drain_timeout)}: {cause}")

    async def _blame_the_template(self, cause: str) -> None:
        if self._pool and self._command.reason is Reason.DRIFTED:
            await self._tools.note_unready(self._pool.name, "successors", cause)

    def _successors_are_placed(self) -> bool:
        claims = self._state.commitments.open_claims(self._command.id)
        ours = [claim for claim in claims if claim.displaced and claim.phantom.node == self._name]
        self.ticket.halted = False
        return not [claim for claim in ours if not self._is_placed(claim)]

    def _is_placed(self, claim: RoomClaim) -> bool:
        """Ends the claim if no successor is coming, and raises Abandon if one has found no node."""
        state, pod, now = self._state, claim.phantom, self._state.now()
        waiting = [other for other in state.occupancy.pods_of(pod.owner) if other.active and not other.node]
        before = state.occupancy.current(pod)
        if before and not before.wishes.handover and self._remaining([before]):
            return False  # while it stops, it may itself be what keeps its successor out
        waited = now - self._absent_since.setdefault(pod.uid, now)
        if pod.owner and (stranded := next((other for other in waiting if other.unschedulable), None)):
            self.ticket.halted = not self.ticket.doomed
            if waited < _STRANDED_AFTER:
                return False
            state.stranded[pod.owner] = now
            if not self.ticket.doomed:
                raise Abandon(f"pod {stranded.key} is unschedulable")
        else:
            controller = state.workloads.controllers.get(pod.owner) if pod.owner else None
            living = sum(other.active for other in state.occupancy.pods_of(pod.owner))
            expected = living < controller.replicas if controller else pod.owner is not None
            if waiting or (expected and waited < (_SUCCESSOR_WAIT if controller else _STRANDED_AFTER)):
                return False
        state.occupancy.release(claim)
        return True

    async def _hurry(self, pods: list[Pod]) -> None:
        """Shorten the grace of pods that were already terminating and would outlast the hard limit."""
        for pod in pods:
            if self.ticket.deadline and pod.deleted_at and pod.deleted_at > self.ticket.deadline + 1:
                await self._delete(pod, max(1, int(self.ticket.deadline - self._state.now())))

    async def _delete(self, pod: Pod, grace: int) -> None:
        with suppress(NotFound, Conflict):
            await self._tools.api(
                lambda cluster: cluster.delete(POD, pod.name, namespace=pod.shape.namespace, uid=pod.uid, grace=grace)
            )

    async def _linger(self) -> bool:
        """Wait for volumes to detach and for annotations that delay deletion. Returns whether it had to."""
        detaching = await self._outwait(self._has_volumes, self._tools.settings.volume_detach_timeout)
        return await self._outwait(self._is_delayed, _DELETION_DELAY) or detaching

    async def _outwait(self, holds: Callable[[], bool], longest: float) -> bool:
        if not holds():
            return False
        timeout = min(longest, self._ends - self._state.now())
        await self._state.topics.until(lambda: not holds(), self._name, timeout=timeout)
        return True

    def _has_volumes(self) -> bool:
        """Those of the pods that stay to the end, such as daemons, will not detach."""
        node, claims = self._state.nodes.get(self._name), self._state.occupancy.actual.facts.claims.data
        pods = (pod for pod in self._state.occupancy.pods_on(self._name) if not pod.terminal)
        in_use = {claims[name].volume for pod in pods for name in pod.shape.claims if name in claims}
        return node is not None and not in_use.issuperset(node.attached)

    def _is_delayed(self) -> bool:
        node = self._state.nodes.get(self._name)
        return node is not None and any(key.startswith(keys.DELAY_DELETION) for key in node.annotations)
