"""Runs each command in a task of its own, and picks up what an earlier process or a failure left behind."""

import logging
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup

from ebbtide.execution.marks import Mark, record_on
from ebbtide.execution.replanning import replan
from ebbtide.execution.sweeping import Sweeper
from ebbtide.execution.tools import Tools
from ebbtide.execution.transaction import Transaction
from ebbtide.model import keys
from ebbtide.model.kinds import NODE
from ebbtide.model.node import Node
from ebbtide.model.offering import Interruption
from ebbtide.model.outcome import Command
from ebbtide.model.record import Phase, Record
from ebbtide.policy.blockers import INSTANCES
from ebbtide.policy.stage import expect_replacement
from ebbtide.scheduling.work import in_slices
from ebbtide.state.topics import Topic

log = logging.getLogger("ebbtide.execution")

_TIDY_EVERY = 5.0
_AFTER_A_FAILURE = 30.0


class Executor:
    def __init__(self, tools: Tools, tasks: TaskGroup) -> None:
        self._tools, self._state, self._tasks = tools, tools.state, tasks
        self._ended: dict[str, float] = {}
        """Commands whose records the watch may go on showing for a moment."""
        self._sweeper = Sweeper(tools)

    def start(self, command: Command) -> None:
        now = self._state.now()
        phase = Phase.LAUNCHING if command.replacements else Phase.DRAINING
        drain_since = None if command.replacements else now
        record = Record(
            command.id, command.method, command.reason, command.nodes, command.replacements, phase, now, now,
            drain_since, saving=command.saving,
        )  # fmt: skip
        marks = [Mark(self._tools, self._state.nodes[name], record, written=False) for name in command.nodes]
        self._tasks.start_soon(self._carry_out, command, Transaction(self._tools, command, marks, resumed=False))

    async def _carry_out(self, command: Command, transaction: Transaction) -> None:
        try:
            await transaction.run()
        except Exception:  # its records stay on the nodes, and it is resumed from them like any other
            log.exception("the command failed", extra={"command": command.id})
            self._tools.tally.failures["command"] += 1
            await anyio.sleep(_AFTER_A_FAILURE)
        finally:
            self._state.commitments.end(command.id)
            self._ended[command.id] = self._state.now()
            self._state.topics.notify(Topic.FLEET)

    async def take_over(self) -> None:
        """Claim what the records on the nodes say is under way. No new command may start before this."""
        state = self._state
        if self._tools.settings.leader_elect:  # the last leader's final writes may not have reached our watch
            listed = await self._tools.api(lambda cluster: cluster.list(NODE))
            marked = [m["metadata"]["name"] for m in listed if keys.COMMAND in (m["metadata"].get("annotations") or {})]
            await state.topics.until(
                lambda: all(
                    name not in state.nodes or keys.COMMAND in state.nodes[name].annotations for name in marked
                ),
                Topic.FLEET,
                timeout=60,
            )
        await state.topics.until(lambda: INSTANCES not in state.stale, Topic.FLEET, timeout=_AFTER_A_FAILURE)
        await self._resume_abandoned()

    async def tidy_up(self) -> NoReturn:
        state, sweeper = self._state, self._sweeper
        while True:
            seen = state.topics.versions[Topic.FLEET]
            await self._resume_abandoned()
            await sweeper.remove_leftovers()
            sweeper.finish_removals(self._tasks)
            wake_at = sweeper.collect_launches(self._tasks)
            self._tools.tally.succeeded("recovery")
            await anyio.sleep(_TIDY_EVERY)
            await state.topics.changed(Topic.FLEET, seen, 0 if self._ended else wake_at - state.now())

    async def _resume_abandoned(self) -> None:
        state = self._state
        self._ended = {command: at for command, at in self._ended.items() if at > state.now() - _TIDY_EVERY}
        found: dict[str, list[tuple[Node, Record]]] = {}
        for node in [node for node in state.nodes.values() if keys.COMMAND in node.annotations]:
            record = record_on(node)
            known = record is None or record.id in state.commitments.running or record.id in self._ended
            if record and not known and node.name not in state.commitments.departures and state.fleet.answers_for(node):
                found.setdefault(record.id, []).append((node, record))
        for command, transaction in [self._resume(marked) for marked in found.values()]:
            try:
                going = [name for name in command.nodes if name in state.commitments.departures]
                await in_slices(replan(self._tools, command, going, may_launch=False), self._tools.clock.breathe)
            finally:
                self._tasks.start_soon(self._carry_out, command, transaction)

    def _resume(self, marked: list[tuple[Node, Record]]) -> tuple[Command, Transaction]:
        state, record = self._state, max((record for _, record in marked), key=lambda r: len(r.replacements))
        command = Command(
            record.id, record.method, record.reason, record.nodes, record.replacements, saving=record.saving
        )
        pools = {node.name: next(iter(state.fleet.pool_names(node)), "") for node, _ in marked}
        state.commitments.begin(command, pools, record.started)
        launching = any(other.phase is Phase.LAUNCHING for _, other in marked)
        for index, replacement in enumerate(record.replacements):
            expect_replacement(state, command.id, replacement)
            instance = state.fleet.launches.get(replacement.name)
            state.commitments.arrivals[replacement.name].provider_id = instance.provider_id if instance else ""
            node = next(iter(state.fleet.nodes_of(instance.provider_id)), None) if instance else None
            if not launching or index < record.arrived or (node and node.ready):
                state.occupancy.drop_planned(replacement.name)
        for node, own in marked:
            if own.reclaimed_at is not None:
                notice = Interruption(node.provider_id, "a notice from before the restart", own.reclaimed_at)
                state.fleet.interruptions[node.provider_id] = notice
            for pod in list(state.occupancy.pods_on(node.name)):
                if pod.needs_a_place and not pod.wishes.handover:
                    state.commitments.claim(command.id, pod, None)
        marks = [Mark(self._tools, node, own, written=True) for node, own in marked]
        return command, Transaction(self._tools, command, marks, resumed=True)
