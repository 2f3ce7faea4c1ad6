"""The writes that grow and shrink a group.

A removal has these steps. Each is decided from the objects alone, so any process can take the next one.

1. Mark the Machine, which makes it its set's first choice.
2. Lower the group's replicas, and record that in its journal.
3. If the group is mixed, lower the Machine's own set as well. The deployment's controller would take the replica from
   its oldest set whatever is marked, so step 2 pauses the deployment.
4. Delete the Machine. Waiting for its set to do that would fail if a launch raised the replicas again first.
5. Resume the deployment once its sets have been seen to shrink, and forget the Machine once it is gone.
"""

from dataclasses import replace

import anyio

from ebbtide_adapters.clusterapi import names
from ebbtide_adapters.clusterapi.group import Group
from ebbtide_adapters.clusterapi.journal import Journal
from ebbtide_adapters.clusterapi.management import Management
from ebbtide_adapters.clusterapi.objects import Machine, Scalable

_PAUSE_TAKES_SECONDS = 1.0
"""For a reconciliation of the deployment that began before the pause to end."""


class Scaler:
    """Each method makes its writes from one reading of the group, which is out of date afterwards."""

    def __init__(self, management: Management) -> None:
        self._management = management

    async def grow(self, group: Group, token: str) -> None:
        await self._record(group, group.journal.with_launch(token, group.watermark()), change=1)

    async def stamp(self, machine: Machine, token: str) -> None:
        await self._management.update(machine, {names.TOKEN: token})

    async def close(self, group: Group, token: str) -> None:
        """End a launch, and keep what it added."""
        await self._record(group, group.journal.without_launch(token))

    async def withdraw(self, group: Group, token: str) -> None:
        """End a launch that has no provider ID, and take back what it added."""
        machine = group.claims[token]
        others = sum(not found.leaving for found in group.machines if found is not machine)
        # If someone has taken it back already, shrinking again would remove a Machine that is in use.
        if group.owner.replicas <= max(group.minimum, others):
            await self.close(group, token)
        elif machine:
            await self.choose(machine, token)
        else:
            await self._shrink(group, group.journal.without_launch(token), {token: group.current_set})

    async def choose(self, machine: Machine, token: str = "") -> None:
        """Commit to removing the Machine. `advance` does the rest."""
        await self._management.update(
            machine, {names.DELETE_MACHINE: names.OURS} | ({names.TOKEN: token} if token else {})
        )

    async def advance(self, group: Group) -> bool:
        """Take the next step of the group's removals. False if there is none to take now."""
        if group.uncounted:
            journal = group.journal
            for machine in group.uncounted:
                journal = journal.without_launch(machine.token)
            await self._shrink(group, journal, {machine.uid: group.set_of(machine) for machine in group.uncounted})
            return True
        return await self._shrink_a_set(group) or await self._delete_chosen(group) or await self._finish(group)

    async def _shrink(self, group: Group, journal: Journal, removals: dict[str, Scalable | None]) -> None:
        steered = group.mixed or group.owner.annotations.get(names.PAUSED) == names.OURS
        for key, machine_set in removals.items():
            journal = journal.with_removal(key, machine_set.name if steered and machine_set else "")
        if steered and names.PAUSED not in group.owner.annotations:
            await self._record(group, journal, {names.PAUSED: names.OURS}, change=-len(removals))
            await anyio.sleep(_PAUSE_TAKES_SECONDS)
        else:
            await self._record(group, journal, change=-len(removals))

    async def _shrink_a_set(self, group: Group) -> bool:
        if sum(found.replicas for found in group.sets) <= group.owner.replicas:
            return False
        for machine_set in group.sets:
            owed = [key for key, name in group.journal.removals.items() if name == machine_set.name]
            done = [key for key in machine_set.annotations.get(names.SHRUNK_FOR, "").split(",") if key in owed]
            if machine_set.replicas and (key := next((key for key in owed if key not in done), None)):
                marker = {names.SHRUNK_FOR: ",".join([*done, key])}
                await self._management.update(machine_set, marker, machine_set.replicas - 1)
                return True
        return False

    async def _delete_chosen(self, group: Group) -> bool:
        waiting = [machine for machine in group.machines if machine.chosen and not machine.deleting]
        for machine in waiting:
            await self._management.delete(machine)
        return bool(waiting)

    async def _finish(self, group: Group) -> bool:
        removals = group.journal.removals
        if not all(found.observed for found in group.sets if found.name in removals.values()):
            return False
        remaining = {machine.uid: "" for machine in group.machines if machine.uid in removals}
        paused = group.owner.annotations.get(names.PAUSED) == names.OURS
        if remaining == removals and not paused:
            return False
        await self._record(group, replace(group.journal, removals=remaining), {names.PAUSED: None} if paused else {})
        return True

    async def _record(
        self, group: Group, journal: Journal, annotations: dict[str, str | None] | None = None, *, change: int = 0
    ) -> None:
        replicas = max(0, group.owner.replicas + change) if change else None
        await self._management.update(group.owner, {names.JOURNAL: journal.text(), **(annotations or {})}, replicas)
