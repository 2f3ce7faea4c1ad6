"""One command from start to end: taint, launch, drain, terminate, or roll back."""

import logging
import math
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import orjson

from ebbtide.events import CommandFinished, CommandRolledBack, CommandStarted, NodeLaunched, NodeTerminated
from ebbtide.execution.calls import Abandon
from ebbtide.execution.drain import TICK, Drain
from ebbtide.execution.handover import reattach
from ebbtide.execution.launching import SETTLING, bring_up, destroy, inspect, node_of, take_down
from ebbtide.execution.marks import Mark
from ebbtide.execution.notes import write_notes
from ebbtide.execution.replanning import replan
from ebbtide.execution.tools import Tools
from ebbtide.model.budget import Reason
from ebbtide.model.control import STARTS, Control, pool_key
from ebbtide.model.errors import InputError
from ebbtide.model.outcome import Command, Replacement
from ebbtide.model.pool import NodePool
from ebbtide.model.record import Phase
from ebbtide.policy.allowance import overdrawn_quotas, recent_starts
from ebbtide.policy.blockers import INSTANCES, is_doomed
from ebbtide.policy.drain_groups import grace_for
from ebbtide.policy.stage import expect_replacement
from ebbtide.policy.worth import price_of
from ebbtide.ports import ClusterError, ProviderError
from ebbtide.scheduling.work import in_slices
from ebbtide.state.topics import Topic

log = logging.getLogger("ebbtide.execution")

_MOST_RESCUES = 3
_SECOND_OPINION_AFTER = 2.0
_SHORT_REST = 5.0
_FAILURES = (Abandon, ClusterError, ProviderError, InputError)


async def _together(steps: Iterable[Callable[[], Coroutine[Any, Any, object]]]) -> None:
    """The first failure cancels the other steps, and is raised as it is."""
    try:
        async with anyio.create_task_group() as tasks:
            for step in steps:
                tasks.start_soon(step)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


class Transaction:
    """Cancelling it leaves everything as it is on the Nodes, from which another can be made to carry on."""

    def __init__(self, tools: Tools, command: Command, marks: Sequence[Mark], *, resumed: bool) -> None:
        self._tools, self._state, self._command, self._resumed = tools, tools.state, command, resumed
        self._marks = {mark.name: mark for mark in marks}
        self._drains: dict[str, Drain] = {}
        self._scopes: dict[str, anyio.CancelScope] = {}
        self._causes: dict[str, Exception] = {}
        """For each node that is to be given back, why. The empty name stands for a command without nodes."""
        self._extra = {"command": command.id}

    async def run(self) -> None:
        command, tally = self._command, self._tools.tally
        if not self._resumed:
            tally.commands[command.method, "started"] += 1
        tally.publish(CommandStarted(command))
        machines = ", ".join(replacement.offering.instance_type for replacement in command.replacements)
        verb = "resuming" if self._resumed else "starting"
        summary = f"removes [{', '.join(command.nodes)}], launches [{machines}]"
        log.info("%s %s: %s %s", verb, command.method, summary, command.detail, extra=self._extra)
        for mark in self._marks.values():
            if mark.record.phase is Phase.ROLLING_BACK:
                self._give_up([mark.name], Abandon("it was being rolled back", retry_soon=True))
        try:
            await self._prepare()
        except _FAILURES as error:
            self._give_up(self._going() or [""], error)
        async with anyio.create_task_group() as supervision:
            supervision.start_soon(self._supervise)
            await _together(partial(self._see_off, mark) for mark in self._marks.values())
            supervision.cancel_scope.cancel()
        await self._conclude()

    def _going(self) -> list[str]:
        """The nodes that can still be given back, and are not to be so far."""
        marks = self._marks.values()
        return [
            m.name for m in marks if m.name not in self._causes and m.record.phase is not Phase.TERMINATING and m.node()
        ]

    def _give_up(self, names: Iterable[str], cause: Exception) -> None:
        for name in names:
            self._causes.setdefault(name, cause)
            if scope := self._scopes.get(name):
                scope.cancel()

    async def _prepare(self) -> None:
        state, marks = self._state, list(self._marks.values())
        if not self._resumed:
            await self._note_starts()
            await _together(mark.apply for mark in marks)
        elif self._causes and all(mark.record.drain_since is None for mark in marks):
            raise next(iter(self._causes.values()))
        elif len(marks) < len(self._command.nodes) and all(mark.record.drain_since is None for mark in marks):
            raise Abandon("it was interrupted before all its nodes were tainted", retry_soon=True)
        going = [self._marks[name] for name in self._going()]
        launching = [mark.record.phase_since for mark in going if mark.record.phase is Phase.LAUNCHING]
        if launching or not marks:
            await self._launch_unless_aborted(self._command.replacements, min(launching, default=state.now()))
        elif going:
            await anyio.sleep(SETTLING)

    async def _note_starts(self) -> None:
        """A budget that is a rate must remember this command after its nodes, and this process, have gone."""
        fleet = self._state.fleet

        def with_ours(pool: NodePool, control: Control) -> dict[str, str]:
            starts = recent_starts(self._state, pool, control)
            return {pool_key(STARTS, pool.name): orjson.dumps(starts).decode()}

        pools = {
            pool.name: pool for mark in self._marks.values() if (node := mark.node()) and (pool := fleet.pool_of(node))
        }
        for pool in pools.values():
            if any(budget.per for budget in pool.budgets):
                await write_notes(self._tools.api, self._tools.settings.namespace, partial(with_ours, pool))

    async def _launch_unless_aborted(self, replacements: Sequence[Replacement], since: float) -> None:
        async def launch(scope: anyio.CancelScope) -> None:
            await self._launch(replacements, since)
            scope.cancel()

        async def watch() -> None:
            while not any(mark.was_taken_back() for mark in self._marks.values() if mark.name not in self._causes):
                await self._state.topics.wait(*self._marks)
            raise Abandon("it was aborted")

        with anyio.CancelScope(deadline=anyio.current_time() + self._time_to_wait()) as scope:
            try:
                await _together((partial(launch, scope), watch))
            except Abandon as error:
                if self._time_to_wait() == math.inf:
                    raise
                log.warning("draining without a replacement: %s", error, extra=self._extra)

    def _time_to_wait(self) -> float:
        """Pods on a machine that the cloud is taking cannot wait for a replacement beyond their last moment."""
        state, left = self._state, math.inf
        for node in filter(None, (mark.node() for mark in self._marks.values())):
            if is_doomed(state, node, self._command.reason):
                graces = [
                    grace_for(self._tools.settings, pod)
                    for pod in state.occupancy.pods_on(node.name)
                    if pod.needs_a_place
                ]
                left = (
                    (state.fleet.interruptions[node.provider_id].deadline or 0) - state.now() - max(graces, default=0)
                )
        return max(left - 2 * SETTLING, SETTLING)

    async def _launch(self, replacements: Sequence[Replacement], since: float) -> None:
        tools, state = self._tools, self._state

        async def one(replacement: Replacement) -> None:
            arrival = state.commitments.arrivals[replacement.name]
            node = await bring_up(tools, arrival, since + tools.settings.launch_timeout)
            await inspect(tools, arrival, node.name)
            state.commitments.arrive(replacement.name, node.name)
            tools.tally.publish(NodeLaunched(self._command, node.name))

        await _together(partial(one, replacement) for replacement in replacements)
        going = [node for name in self._going() if (node := state.nodes.get(name))]
        if self._command.reason is Reason.UNDERUTILIZED and not any(m.record.drain_since for m in self._marks.values()):
            # A node group may have picked another type than was hoped for.
            real = filter(None, (node_of(tools, state.commitments.arrivals[r.name]) for r in replacements))
            if price_of(state, real) >= price_of(state, going):
                raise Abandon("the machines that came cost more than they save")
        if self._time_to_wait() == math.inf:
            for quota in overdrawn_quotas(state, going, ()):
                raise Abandon(quota.detail)
            if not any(m.record.drain_since for m in self._marks.values()):
                await self._find_room()

    async def _supervise(self) -> None:
        """Notices an abort, and pods whose room has gone."""
        while True:
            await anyio.sleep(TICK)
            self._give_up(
                [name for name in self._going() if self._marks[name].was_taken_back()], Abandon("it was aborted")
            )
            if self._lacks_room() and self._time_to_wait() == math.inf:
                try:
                    await self._find_room()
                except _FAILURES as error:
                    self._give_up(self._going(), error)
                await anyio.sleep(TICK)

    def _lacks_room(self) -> bool:
        going, claims = self._going(), self._state.commitments.open_claims(self._command.id)
        if any(c.target is None and not c.displaced and c.phantom.node in going for c in claims):
            return True
        waiting = {claim.phantom.uid for claim in claims if not claim.displaced}
        return any(drain.ticket.homeless & waiting for name, drain in self._drains.items() if name in going)

    async def _find_room(self) -> None:
        """Recheck the fit. Where pods have no room, launch some if that pays, or else give their nodes back."""
        for second_opinion in (False, True):
            going = self._going()
            may_launch = second_opinion and self._rescues() < _MOST_RESCUES
            work = replan(self._tools, self._command, going, may_launch=may_launch)
            stuck, launches = await in_slices(work, self._tools.clock.breathe)
            if not stuck:
                return
            if not second_opinion:  # pods in the air make the picture look worse than it is
                await anyio.sleep(_SECOND_OPINION_AFTER)
        if launches:
            await self._rescue(launches)
        for pod in stuck if not launches else ():
            self._give_up([pod.node or ""], Abandon(f"no node has room for pod {pod.key} any more"))

    def _rescues(self) -> int:
        return len(
            {r.name.split("-")[2][:2] for r in self._command.replacements if r.name.split("-")[2].startswith("r")}
        )

    async def _rescue(self, planned: Sequence[Replacement]) -> None:
        command, round = self._command, self._rescues() + 1
        launches = tuple(
            replace(r, name=f"ebb-{command.id}-r{round}x{index}") for index, r in enumerate(planned, start=1)
        )
        cost = sum(replacement.offering.price or 0.0 for replacement in launches)
        self._command = replace(command, replacements=command.replacements + launches, saving=command.saving - cost)
        log.info("launching %d more for pods whose room has gone", len(launches), extra=self._extra)
        for replacement in launches:
            expect_replacement(self._state, command.id, replacement)
        marks = [self._marks[name] for name in self._going()]
        await _together(partial(mark.advance, Phase.LAUNCHING, self._command.replacements) for mark in marks)
        await in_slices(replan(self._tools, self._command, self._going(), may_launch=False), self._tools.clock.breathe)
        await self._launch(launches, self._state.now())
        await _together(partial(self._marks[name].advance, Phase.DRAINING) for name in self._going())

    async def _see_off(self, mark: Mark) -> None:
        try:
            if mark.name in self._going():
                with anyio.CancelScope() as self._scopes[mark.name]:
                    await self._drain(mark)
                del self._scopes[mark.name]
            if mark.name not in self._causes:
                await self._terminate(mark)
                return
        except _FAILURES as error:
            self._give_up([mark.name], error)
        await self._give_back(mark)

    async def _drain(self, mark: Mark) -> None:
        if mark.record.phase is not Phase.DRAINING or self._resumed:
            await mark.advance(Phase.DRAINING)
        await self._state.topics.until(lambda: mark.is_visible() or not mark.node(), mark.name, timeout=60)
        if mark.node():
            self._drains[mark.name] = Drain(self._tools, self._command, mark.name, mark.record, mark.note_progress)
            await self._drains[mark.name].run()

    async def _terminate(self, mark: Mark) -> None:
        tools, state = self._tools, self._state
        if await mark.advance(Phase.TERMINATING) if mark.record.phase is not Phase.TERMINATING else True:
            while True:
                try:
                    await destroy(tools, mark.provider_id)
                    break
                except (ProviderError, ClusterError) as error:
                    log.warning("cannot terminate %s: %s", mark.name, error, extra=self._extra)
                    await tools.inventory.refresh(INSTANCES)
                    instance = state.fleet.instances.get(mark.provider_id)
                    if INSTANCES not in state.stale and instance and not instance.terminating:
                        raise
                    await anyio.sleep(30)
            await state.topics.until(lambda: not mark.node(), mark.name)
        if state.fleet.instances.get(mark.provider_id) and state.fleet.instances[mark.provider_id].quotas:
            await tools.inventory.refresh(INSTANCES)  # its share of a quota must not look free twice
        state.commitments.let_go(mark.name)
        tools.tally.publish(NodeTerminated(self._command, mark.name))
        log.info("removed %s", mark.name, extra={**self._extra, "node": mark.name})

    async def _give_back(self, mark: Mark) -> None:
        tools, cause = self._tools, self._causes[mark.name]
        rest = _SHORT_REST if isinstance(cause, Abandon) and cause.retry_soon else tools.settings.retry_after
        setback = self._state.setbacks.note(("node", mark.name), f"a command was undone: {cause}", rest)
        log.warning("giving %s back: %s", mark.name, cause, extra={**self._extra, "node": mark.name})
        await mark.give_back(setback.until)
        self._state.commitments.give_back(self._command.id, mark.name)
        for pod in [pod for pod in self._state.handovers.values() if pod.node == mark.name]:
            await reattach(tools.api, pod)

    async def _conclude(self) -> None:
        command, tally, state = self._command, self._tools.tally, self._state
        if not self._causes:
            if not self._marks:  # the pods that it was launched for keep their claim until they arrive
                claims = state.commitments.open_claims(command.id)
                await state.topics.until(
                    lambda: not any(c.phantom.key in state.occupancy.pending for c in claims),
                    Topic.ANYTHING,
                    timeout=30,
                )
            tally.commands[command.method, "finished"] += 1
            tally.saving += command.saving
            tally.publish(CommandFinished(command))
            return
        for replacement in command.replacements:
            try:
                await take_down(self._tools, state.commitments.arrivals[replacement.name])
            except (ProviderError, InputError) as error:
                log.error("cannot remove the replacement %s: %s", replacement.name, error, extra=self._extra)
        await _together(mark.erase for mark in self._marks.values() if mark.name in self._causes)
        tally.commands[command.method, "rolled-back"] += 1
        tally.publish(CommandRolledBack(command, str(next(iter(self._causes.values())))))
