"""What every step of a command works with."""

import logging
from dataclasses import dataclass

from ebbtide.events import DriftPaused
from ebbtide.execution.calls import Api, Cloud
from ebbtide.execution.gate import Gate
from ebbtide.execution.inventory import Inventory
from ebbtide.execution.notes import write_notes
from ebbtide.model.control import DRIFT_PAUSED, pool_key
from ebbtide.model.errors import InputError
from ebbtide.model.kinds import POD
from ebbtide.model.pod import Pod
from ebbtide.policy.planner import Planner
from ebbtide.ports import Clock
from ebbtide.settings import Settings
from ebbtide.state.cluster import ClusterState
from ebbtide.tally import Tally

log = logging.getLogger("ebbtide.execution")

_FAILURES_THAT_PAUSE_DRIFT = 3


@dataclass(frozen=True, slots=True)
class Tools:
    state: ClusterState
    settings: Settings
    clock: Clock
    tally: Tally
    planner: Planner
    api: Api
    cloud: Cloud
    inventory: Inventory
    gate: Gate

    async def read_pods(self, node: str) -> list[Pod]:
        """From the API server, for the watch may lag. Raises InputError if one cannot be read."""
        pods = []
        for manifest in await self.api(lambda cluster: cluster.list(POD, fields={"spec.nodeName": node})):
            try:
                pods.append(self.state.pod_reader.read(manifest))
            except InputError as error:
                error.subject = f"Pod {manifest['metadata']['name']}"
                raise
        return [pod for pod in pods if not pod.terminal]

    async def pause_drift(self, pool: str, cause: str) -> None:
        if pool not in self.state.control.drift_paused:
            await write_notes(self.api, self.settings.namespace, lambda _: {pool_key(DRIFT_PAUSED, pool): cause})
            log.error("paused drift in pool %s: %s", pool, cause)
            self.tally.publish(DriftPaused(pool, cause))

    async def note_unready(self, pool: str, what: str, cause: str) -> None:
        """A replacement or a successor did not become Ready. Several in a row, and the new template is suspect."""
        if self.state.setbacks.note((what, pool), cause, 0).failures >= _FAILURES_THAT_PAUSE_DRIFT:
            self.state.setbacks.clear((what, pool))
            await self.pause_drift(pool, f"{what} keep failing to become Ready; the last time, {cause}")
