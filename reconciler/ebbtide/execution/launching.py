"""Brings one replacement up, or takes it down again."""

import logging
from contextlib import suppress
from dataclasses import replace

import anyio
import orjson

from ebbtide.execution.calls import Abandon
from ebbtide.execution.node_edits import NodeEdit, edit_node
from ebbtide.execution.notes import write_notes
from ebbtide.execution.tools import Tools
from ebbtide.model import keys
from ebbtide.model.control import SIZES, Control
from ebbtide.model.kinds import NODE
from ebbtide.model.node import DISRUPTED_TAINT, Node
from ebbtide.model.offering import LaunchRequest
from ebbtide.model.pod import Role
from ebbtide.model.pool import NodePool
from ebbtide.model.record import Launched, read_launched
from ebbtide.model.units import format_duration, format_quantity
from ebbtide.policy.blockers import DRIFT, INSTANCES, OFFERINGS, opt_outs
from ebbtide.ports import Conflict, InsufficientCapacity, NotFound, ProviderError
from ebbtide.scheduling.market import daemons_for
from ebbtide.state.catalog import pool_label
from ebbtide.state.commitments import Arrival
from ebbtide.state.conditions import Health
from ebbtide.state.topics import Topic

log = logging.getLogger("ebbtide.execution")

POLL = 5.0
SETTLING = 1.0
"""Time for the scheduler to see a new taint, and for a binding that was under way to arrive."""
_SOLD_OUT_FOR = 180.0
_DAEMON_WAIT = 15.0
_SIZE_TOLERANCE = 0.99
_SIZED = ("cpu", "memory", "pods")


def node_of(tools: Tools, arrival: Arrival) -> Node | None:
    return next(iter(tools.state.fleet.nodes_of(arrival.provider_id)), None)


async def bring_up(tools: Tools, arrival: Arrival, deadline: float) -> Node:
    """Launch, and wait until the node counts. Raises Abandon, having noted what should rest."""
    state, replacement = tools.state, arrival.replacement
    pool, offering = state.fleet.pools.get(replacement.pool), replacement.offering
    if pool is None:
        raise Abandon(f"pool {replacement.pool} is gone or cannot be read")
    try:
        # After a restart past the deadline, a node that came up meanwhile is still worth a look.
        with anyio.move_on_after(max(deadline - state.now(), 2 * POLL)):
            node = await _launch_and_wait(tools, arrival, pool)
            state.setbacks.clear(("replacements", pool.name))
            state.setbacks.clear(("pool", pool.name))
            return node
    except InsufficientCapacity as error:
        state.setbacks.note(("offering", offering.key), str(error), _SOLD_OUT_FOR, longest=10 * _SOLD_OUT_FOR)
        raise Abandon(
            f"no capacity for {offering.instance_type} in {offering.zone}: {error}", retry_soon=True
        ) from error
    except ProviderError as error:
        state.setbacks.note(("offering", offering.key), str(error), tools.settings.retry_after)
        state.setbacks.note(("pool", pool.name), str(error), 30, longest=1800)
        raise Abandon(f"cannot launch {offering.instance_type}: {error}") from error
    cause = f"{offering.instance_type} was not Ready within {format_duration(tools.settings.launch_timeout)}"
    state.setbacks.note(("offering", offering.key), cause, tools.settings.retry_after)
    if arrival.provider_id:
        await tools.note_unready(pool.name, "replacements", cause)
    raise Abandon(cause)


def _request(tools: Tools, arrival: Arrival, pool: NodePool) -> LaunchRequest:
    replacement = arrival.replacement
    # A record read back after a restart has only the offering's key and size.
    listed = tools.state.fleet.catalog.listed(replacement.offering.key) if not replacement.offering.labels else None
    annotations = {**pool.annotations, keys.LAUNCHED: Launched(replacement.name, pool.template_hash).encode()}
    return LaunchRequest(
        token=replacement.name,
        pool=pool.name,
        offering=replace(listed, allocatable=replacement.offering.allocatable) if listed else replacement.offering,
        labels=replacement.labels,
        annotations=annotations,
        taints=pool.taints,
        startup_taints=pool.startup_taints,
        alternatives=replacement.alternatives,
    )


async def _launch_and_wait(tools: Tools, arrival: Arrival, pool: NodePool) -> Node:
    state, request = tools.state, _request(tools, arrival, pool)
    while not (instance := await tools.cloud(lambda provider: provider.launch(request))).provider_id:
        await anyio.sleep(POLL / 2)
    arrival.provider_id = instance.provider_id
    tools.inventory.ask_soon(INSTANCES, *((OFFERINGS,) if request.offering.available is not None else ()))
    await state.topics.until(lambda: node_of(tools, arrival), Topic.FLEET)
    node = node_of(tools, arrival)
    assert node is not None

    def stamp(edit: NodeEdit) -> None:
        for key, value in pool_label(pool).items():
            edit.label(key, value)
        for key, value in request.annotations.items() if keys.LAUNCHED not in edit.node.annotations else ():
            edit.annotate(key, value)

    await edit_node(tools.api, node.name, stamp)
    awaited = [name for name, amount in request.offering.allocatable.items() if amount and "/" in name]

    def counts() -> bool:
        now = state.nodes.get(node.name)
        if now is None:
            raise Abandon(f"the replacement {node.name} has vanished")
        registered = now.instance_type != request.offering.instance_type or all(map(now.allocatable.get, awaited))
        healthy = state.conditions.health(now) is Health.WELL and not now.taint(keys.NOT_READY)
        return healthy and registered and keys.LAUNCHED in now.annotations

    await state.topics.until(counts, node.name)
    return state.nodes[node.name]


async def inspect(tools: Tools, arrival: Arrival, name: str) -> None:
    """Let the daemons take their room, and refuse a node that is too small or already drifted."""
    state, offering = tools.state, arrival.replacement.offering

    def has_daemons() -> bool:
        present, node = {pod.owner for pod in state.occupancy.pods_on(name)}, state.nodes.get(name)
        return node is None or all(daemon.owner in present for daemon in daemons_for(node, state.workloads.daemons()))

    await state.topics.until(has_daemons, name, timeout=_DAEMON_WAIT)
    await tools.inventory.refresh(INSTANCES, DRIFT)
    if (node := state.nodes.get(name)) is None:
        raise Abandon(f"the replacement {name} has vanished")
    short = {
        resource: node.allocatable.get(resource, 0)
        for resource, amount in offering.allocatable.items()
        if node.allocatable.get(resource, 0) < amount and node.instance_type == offering.instance_type
    }
    if short:

        def remember(control: Control) -> dict[str, str]:
            known = {**control.sizes.get(node.instance_type, {}), **short}
            return {SIZES: orjson.dumps({**control.sizes, node.instance_type: known}).decode()}

        await write_notes(tools.api, tools.settings.namespace, remember)
    for resource, amount in short.items():
        if amount < _SIZE_TOLERANCE * (promised := offering.allocatable[resource]) and (
            resource in _SIZED or "/" in resource
        ):
            has, wanted = format_quantity(resource, amount), format_quantity(resource, promised)
            raise Abandon(f"{name} has {has} of {resource}, and {wanted} was advertised", retry_soon=True)
    if drift := state.conditions.drifted().get(name):
        cause, pool = f"the replacement {name} arrived drifted: {drift.detail}", state.fleet.pool_of(node)
        launched = read_launched(node.annotations)
        if pool and launched and launched.template_hash == pool.template_hash:  # not merely edited meanwhile
            await tools.pause_drift(pool.name, cause)
        raise Abandon(cause)


async def take_down(tools: Tools, arrival: Arrival) -> None:
    """Remove a replacement unless a workload has found it."""
    token = arrival.replacement.name
    await tools.cloud(lambda provider: provider.cancel(token))
    if not arrival.provider_id:
        listed = await tools.cloud(lambda provider: provider.instances())
        arrival.provider_id = next((instance.provider_id for instance in listed if instance.token == token), "")
    if not arrival.provider_id:
        return
    node = node_of(tools, arrival)
    if node and await edit_node(tools.api, node.name, lambda edit: edit.set_taint(DISRUPTED_TAINT)):
        await anyio.sleep(SETTLING)
        pods = await tools.read_pods(node.name)
        if any(opt_outs(node)) or any(pod.role is Role.WORKLOAD for pod in pods):
            await edit_node(tools.api, node.name, NodeEdit.give_back)
            return
    await destroy(tools, arrival.provider_id)


async def destroy(tools: Tools, provider_id: str) -> None:
    """Terminate the machine, and only once it is gone delete its Node."""
    while not await tools.cloud(lambda provider: provider.terminate(provider_id)):
        tools.inventory.ask_soon(INSTANCES)
        await anyio.sleep(POLL)
    tools.inventory.ask_soon(INSTANCES)
    for node in list(tools.state.fleet.nodes_of(provider_id)):
        await _delete(tools, node)


async def _delete(tools: Tools, node: Node) -> None:
    with suppress(NotFound, Conflict):
        await tools.api(lambda cluster: cluster.delete(NODE, node.name, uid=node.uid or None))
