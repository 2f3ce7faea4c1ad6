"""Which sick nodes are to be replaced."""

import math

from ebbtide.model.node import Node
from ebbtide.state.cluster import ClusterState
from ebbtide.state.conditions import Health

_MOST_SICK = 0.2


def repair_times(state: ClusterState) -> dict[str, float]:
    """When each is due. Where much of a pool is sick the cause is hardly the machines, and none is."""
    unready: dict[str, list[Node]] = {}
    for node in state.conditions.unsettled().values():
        pool = state.fleet.pool_of(node)
        if pool and pool.repair_after is not None and not node.ready:
            unready.setdefault(pool.name, []).append(node)
    times = {}
    for name, nodes in unready.items():
        sick = sum(state.conditions.health(node) is Health.SICK for node in nodes)
        if sick <= math.ceil(_MOST_SICK * len(state.fleet.members(name)) - 1e-9):
            for node in nodes:
                due = (node.ready_changed or node.created or 0.0) + (state.fleet.pools[name].repair_after or 0.0)
                times[node.name] = max(due, state.conditions.boot_ends(node))
    return times
