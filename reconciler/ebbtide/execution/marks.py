"""A command's taint and record on its nodes."""

from contextlib import suppress
from dataclasses import replace

from ebbtide.execution.calls import Abandon
from ebbtide.execution.node_edits import NodeEdit, edit_node
from ebbtide.execution.tools import Tools
from ebbtide.model import keys
from ebbtide.model.errors import InputError
from ebbtide.model.node import DISRUPTED_TAINT, Node
from ebbtide.model.outcome import Replacement
from ebbtide.model.record import Phase, Record, read_record
from ebbtide.model.units import format_time
from ebbtide.policy.blockers import opt_outs
from ebbtide.state.conditions import drain_sign


def record_on(node: Node | None) -> Record | None:
    """None also for a record that cannot be read, which may be a later release's: that node is left alone."""
    with suppress(InputError):
        return read_record(node.annotations) if node else None
    return None


class Mark:
    """One node's part in a command. Every write first checks that nobody has taken the node back."""

    def __init__(self, tools: Tools, node: Node, record: Record, *, written: bool) -> None:
        self.name, self.provider_id, self.record = node.name, node.provider_id, record
        self._tools, self._uid, self._seen = tools, node.uid, written

    def _is_ours(self, node: Node) -> bool:
        record = record_on(node)
        return record is not None and record.id == self.record.id

    def _is_leaving(self, node: Node) -> bool:
        record = record_on(node)
        return bool(
            self._is_ours(node) and record and record.phase is not Phase.ROLLING_BACK and node.taint(keys.DISRUPTED)
        )

    def node(self) -> Node | None:
        node = self._tools.state.nodes.get(self.name)
        return node if node and node.uid == self._uid else None

    def is_visible(self) -> bool:
        """Whether the watch shows the taint."""
        node = self.node()
        return node is not None and self._is_leaving(node)

    def was_taken_back(self) -> bool:
        """Whether someone has aborted the command or removed the taint, as far as the watch shows."""
        self._seen |= self.is_visible()
        return self._seen and self.node() is not None and not self.is_visible()

    async def apply(self) -> None:
        def change(edit: NodeEdit) -> None:
            node = edit.node
            if self._is_ours(node):  # an earlier attempt got through
                return
            objections = [blocker.detail for blocker in opt_outs(node)] if self.record.method != "interruption" else []
            if node.cordoned or drain_sign(node) or keys.COMMAND in node.annotations:
                objections.append("someone else has cordoned it or is removing it")
            if objections:
                raise Abandon(f"{self.name}: {objections[0]}", retry_soon=True)
            edit.set_taint(DISRUPTED_TAINT)
            edit.annotate(keys.COMMAND, self.record.encode())
            if self.record.phase is Phase.DRAINING:
                edit.leave_load_balancers()

        if not await edit_node(self._tools.api, self.name, change, self._uid):
            raise Abandon(f"{self.name} is gone", retry_soon=True)

    async def advance(self, phase: Phase, replacements: tuple[Replacement, ...] | None = None) -> bool:
        """Returns False if the node is gone."""
        now, record = self._tools.state.now(), self.record
        record = replace(
            record,
            phase=phase,
            phase_since=record.phase_since if phase is record.phase and replacements is None else now,
            replacements=record.replacements if replacements is None else replacements,
            drain_since=record.drain_since or (now if phase is Phase.DRAINING else None),
        )
        return await self._write(record)

    async def note_progress(self) -> None:
        await self._write(replace(self.record, progress=self._tools.state.now()))

    async def _write(self, record: Record) -> bool:
        phase = record.phase

        def change(edit: NodeEdit) -> None:
            if not self._is_leaving(edit.node):
                raise Abandon("it was aborted")
            # A concurrent step of this command may have written more replacements, or a later phase.
            written = record_on(edit.node) or record
            most = max(written.replacements, record.replacements, key=len)
            final = Phase.TERMINATING if written.phase is Phase.TERMINATING else phase
            edit.annotate(keys.COMMAND, replace(record, replacements=most, phase=final).encode())
            if phase is not Phase.LAUNCHING:
                edit.leave_load_balancers()

        there = await edit_node(self._tools.api, self.name, change, self._uid)
        if self.record.phase is not Phase.TERMINATING:
            self.record = record
        return there

    async def give_back(self, rest_until: float) -> None:
        """The record stays until the command's replacements have been seen to."""

        def change(edit: NodeEdit) -> None:
            if (written := record_on(edit.node)) and self._is_ours(edit.node):
                edit.give_back()
                edit.annotate(keys.COMMAND, replace(written, phase=Phase.ROLLING_BACK).encode())
            # Also on a node that looks unmarked: the new version keeps a write that is still under way from landing.
            edit.annotate(keys.RETRY_AFTER, format_time(max(rest_until, edit.node.moment(keys.RETRY_AFTER) or 0)))

        await edit_node(self._tools.api, self.name, change, self._uid)

    async def erase(self) -> None:
        def change(edit: NodeEdit) -> None:
            if self._is_ours(edit.node):
                edit.annotate(keys.COMMAND, None)

        await edit_node(self._tools.api, self.name, change, self._uid)
