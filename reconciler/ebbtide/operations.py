"""What an operator does by hand. All of it works on the cluster alone, with the daemon up or down."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from ebbtide.execution.calls import Api, Retrier
from ebbtide.execution.handover import reattach
from ebbtide.execution.marks import record_on
from ebbtide.execution.node_edits import NodeEdit, edit_node
from ebbtide.execution.notes import write_notes
from ebbtide.model import keys, kinds
from ebbtide.model.control import CONTROL_NAME, DRIFT_PAUSED, LEASE_NAME, PAUSED, Control, pool_key, read_control
from ebbtide.model.errors import InputError
from ebbtide.model.node import Node, read_node
from ebbtide.model.pod_manifest import PodReader
from ebbtide.model.pool_manifest import parse_pool
from ebbtide.model.record import Phase
from ebbtide.model.units import format_time
from ebbtide.ports import Cluster, NotFound

_REST_AFTER_ABORT = 3600.0
_OUR_ANNOTATIONS = (keys.COMMAND, keys.RETRY_AFTER, keys.LAST_POD_LEFT, keys.DRIFTED_SINCE, keys.LAUNCHED)


@dataclass(frozen=True, slots=True)
class RunningCommand:
    id: str
    method: str
    reason: str
    nodes: tuple[str, ...]
    phase: str
    started: float
    replacements: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Status:
    paused: Mapping[str, str]
    """By scope (`all`, `pool/NAME`, `drift/NAME`), why."""
    leader: str
    commands: tuple[RunningCommand, ...]


def _api(cluster: Cluster) -> Api:
    return Api(cluster, Retrier(Random(), attempts=4))


async def _nodes(api: Api) -> list[Node]:
    nodes = []
    for manifest in await api(lambda cluster: cluster.list(kinds.NODE)):
        with suppress(InputError):
            nodes.append(read_node(manifest))
    return nodes


async def status(cluster: Cluster, namespace: str) -> Status:
    control, leader = Control(), ""
    with suppress(NotFound):
        control = read_control(await cluster.get(kinds.CONFIG_MAP, CONTROL_NAME, namespace=namespace))
    with suppress(NotFound):
        leader = (await cluster.get(kinds.LEASE, LEASE_NAME, namespace=namespace))["spec"].get("holderIdentity") or ""
    by_hand = f"set in the ConfigMap {namespace}/{CONTROL_NAME}"
    paused = {"all": by_hand} if control.paused else {}
    paused |= {f"pool/{pool}": by_hand for pool in sorted(control.paused_pools)}
    paused |= {f"drift/{pool}": cause for pool, cause in control.drift_paused.items()}
    for kind in kinds.POOL_KINDS:
        with suppress(NotFound):
            for manifest in await cluster.list(kind):
                with suppress(InputError):
                    if (pool := parse_pool(manifest)).paused:
                        paused[f"pool/{pool.name}"] = f"it has the annotation {keys.PAUSED}"
    commands: dict[str, RunningCommand] = {}
    for node in await _nodes(_api(cluster)):
        if record := record_on(node):
            machines = tuple(f"{r.offering.instance_type} ({r.name})" for r in record.replacements)
            first = RunningCommand(record.id, record.method, record.reason, (), record.phase, record.started, machines)
            known = commands.get(record.id, first)
            commands[record.id] = replace(known, nodes=(*known.nodes, node.name))
    return Status(paused, leader, tuple(sorted(commands.values(), key=lambda command: command.started)))


async def set_paused(cluster: Cluster, namespace: str, paused: bool, pool: str | None = None) -> None:
    """Resuming a pool also lifts a pause of its drift."""
    change: dict[str, str | None] = {pool_key(PAUSED, pool): "true" if paused else None}
    if pool and not paused:
        change[pool_key(DRIFT_PAUSED, pool)] = None
    await write_notes(_api(cluster), namespace, lambda _: change)


async def _reattach_pods(api: Api, node: str) -> list[str]:
    reader, restored = PodReader(), []
    for manifest in await api(lambda cluster: cluster.list(kinds.POD, fields={"spec.nodeName": node})):
        if keys.HANDOVER in (manifest["metadata"].get("annotations") or {}):
            pod = reader.read(manifest)
            await reattach(api, pod)
            restored.append(pod.key)
    return restored


async def abort(cluster: Cluster, node: str, now: float) -> tuple[str, ...]:
    """Give back the nodes of this node's command, for an hour. The daemon removes replacements that nothing uses."""
    api, given_back = _api(cluster), []
    nodes = {found.name: found for found in await _nodes(api)}
    command = record_on(nodes.get(node))
    if command is None:
        raise InputError(
            "Ebbtide is not removing it" if node in nodes else "there is no such node", subject=f"node/{node}"
        )
    if command.phase is Phase.TERMINATING:
        raise InputError("it is too late: its machine is being terminated", subject=f"node/{node}")

    def change(edit: NodeEdit) -> None:
        record = record_on(edit.node)
        if record and record.id == command.id and record.phase is not Phase.TERMINATING:
            edit.give_back()
            edit.annotate(
                keys.COMMAND, replace(record, phase=Phase.ROLLING_BACK).encode() if record.replacements else None
            )
            edit.annotate(keys.RETRY_AFTER, format_time(now + _REST_AFTER_ABORT))
            given_back.append(edit.node.name)

    for name in command.nodes:
        await edit_node(api, name, change)
    for name in given_back:
        await _reattach_pods(api, name)
    return tuple(dict.fromkeys(given_back))


async def cleanup(cluster: Cluster, namespace: str) -> tuple[str, ...]:
    """Remove all that Ebbtide wrote to the cluster, but for the labels that put nodes in pools."""
    api, lines = _api(cluster), []

    def change(edit: NodeEdit) -> None:
        edit.give_back()
        edit.drop_taint(keys.OUTDATED)
        for key in _OUR_ANNOTATIONS:
            edit.annotate(key, None)

    for node in await _nodes(api):
        marks = [key for key in (keys.DISRUPTED, keys.OUTDATED) if node.taint(key)]
        marks += [key for key in _OUR_ANNOTATIONS if key in node.annotations]
        if marks:
            await edit_node(api, node.name, change)
            lines.append(f"node/{node.name}: removed {', '.join(marks)}")
        if keys.COMMAND in marks or keys.RETRY_AFTER in marks:
            lines += [f"pod/{key}: returned to its ReplicaSet" for key in await _reattach_pods(api, node.name)]
        if (record := record_on(node)) and record.replacements and node.name == record.nodes[0]:
            lines.append(f"kept the machines of the launches {', '.join(r.name for r in record.replacements)}")
    for kind, name in ((kinds.CONFIG_MAP, CONTROL_NAME), (kinds.LEASE, LEASE_NAME)):
        with suppress(NotFound):
            await cluster.delete(kind, name, namespace=namespace)
            lines.append(f"{kind.name.lower()}/{namespace}/{name}: deleted")
    return tuple(lines)
