"""Brings one replacement up."""

from dataclasses import replace

import anyio
import orjson

from ebbtide.execution.calls import Abandon
from ebbtide.execution.node_edits import NodeEdit, edit_node
from ebbtide.execution.notes import write_notes
from ebbtide.execution.tools import Tools
from ebbtide.model import keys
from ebbtide.model.control import SIZES, Control
from ebbtide.model.node import Node
from ebbtide.model.offering import LaunchRequest, Offering
from ebbtide.model.pool import NodePool
from ebbtide.model.record import Launched, read_launched
from ebbtide.model.units import Resources, format_duration, format_quantity
from ebbtide.policy.blockers import DRIFT, INSTANCES, OFFERINGS
from ebbtide.ports import InsufficientCapacity, ProviderError
from ebbtide.scheduling.market import daemons_for
from ebbtide.state.catalog import pool_label, size_key
from ebbtide.state.commitments import Arrival
from ebbtide.state.conditions import Health
from ebbtide.state.topics import Topic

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


def _promised(tools: Tools, arrival: Arrival) -> Resources:
    """What the node is held to. An extended resource only seen on other nodes counts if its pods request it."""
    state, offering = tools.state, arrival.replacement.offering
    listed = state.fleet.catalog.listed(offering.key) or offering
    claims = state.occupancy.claims_on(arrival.replacement.name)
    binding = {*listed.allocatable, *(resource for claim in claims for resource in claim.phantom.shape.requests)}
    return {name: amount for name, amount in offering.allocatable.items() if "/" not in name or name in binding}


async def _launch_and_wait(tools: Tools, arrival: Arrival, pool: NodePool) -> Node:
    state, request = tools.state, _request(tools, arrival, pool)
    while not (instance := await tools.cloud(lambda provider: provider.launch(request))).provider_id:
        await anyio.sleep(POLL / 2)
    arrival.provider_id = instance.provider_id
    if instance.terminating:
        raise Abandon(f"the replacement {request.token} is already terminating", retry_soon=True)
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
    awaited = [resource for resource, amount in _promised(tools, arrival).items() if amount and "/" in resource]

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
    if node.instance_type == offering.instance_type:
        await _check_size(tools, node, offering, _promised(tools, arrival))
    if drift := state.conditions.drifted().get(name):
        cause, pool = f"the replacement {name} arrived drifted: {drift.detail}", state.fleet.pool_of(node)
        launched = read_launched(node.annotations)
        if pool and launched and launched.template_hash == pool.template_hash:  # not merely edited meanwhile
            await tools.pause_drift(pool.name, cause)
        raise Abandon(cause)


async def _check_size(tools: Tools, node: Node, offering: Offering, promised: Resources) -> None:
    """Remember by how much it falls short, so that the next plan is made with its true size."""
    sizes = {resource: node.allocatable.get(resource, 0) for resource in promised}
    short = {resource: amount for resource, amount in sizes.items() if amount < promised[resource]}

    def remember(control: Control) -> dict[str, str]:
        known = {**control.sizes.get(size_key(offering), {}), **short}
        return {SIZES: orjson.dumps({**control.sizes, size_key(offering): known}).decode()}

    if short:
        await write_notes(tools.api, tools.settings.namespace, remember)
    for resource, amount in short.items():
        if (resource in _SIZED or "/" in resource) and amount < _SIZE_TOLERANCE * promised[resource]:
            has, wanted = format_quantity(resource, amount), format_quantity(resource, promised[resource])
            raise Abandon(f"{node.name} has {has} of {resource}, and {wanted} was advertised", retry_soon=True)
