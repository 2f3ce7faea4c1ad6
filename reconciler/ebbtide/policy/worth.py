"""Whether a consolidation is worth it, and what it may launch."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ebbtide.model import keys
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.offering import RESERVED, SPOT
from ebbtide.model.outcome import Blocker, Replacement
from ebbtide.model.pod import Pod
from ebbtide.model.pool import NodePool
from ebbtide.policy.blockers import OFFERINGS
from ebbtide.scheduling.market import Market, Purse, planned_node, stock_of
from ebbtide.settings import Settings
from ebbtide.state.cluster import ClusterState
from ebbtide.state.node_table import Mask

_BALANCED_THRESHOLD = 0.5
_SMALL_CLUSTER = 12
_FREE_MOVES = 16
"""A small cluster has only small gains, so there this many pods move for nothing, but not off a node of our launch."""


def price_of(state: ClusterState, nodes: Iterable[Node]) -> float:
    return sum(state.fleet.price(node) or 0.0 for node in nodes)


def saving(state: ClusterState, nodes: Iterable[Node], replacements: Iterable[Replacement]) -> float:
    return price_of(state, nodes) - sum(replacement.offering.price or 0.0 for replacement in replacements)


def price_blocker(
    state: ClusterState, settings: Settings, nodes: Sequence[Node], replacements: Sequence[Replacement]
) -> Blocker | None:
    if not replacements:
        return None
    price, saved = price_of(state, nodes), saving(state, nodes, replacements)
    pods = sum(pod.needs_a_place for node in nodes for pod in state.occupancy.pods_on(node.name))
    has_free_moves = is_small(state) and not any(keys.LAUNCHED in node.annotations for node in nodes)
    for_moves = settings.move_cost * (pods - _FREE_MOVES * has_free_moves)
    if saved > 1e-9 and saved >= max(settings.min_saving * price, for_moves) - 1e-9:
        return None
    machines = " + ".join(replacement.offering.instance_type for replacement in replacements)
    if not price:
        detail = f"its pods need another node ({machines}), and its own price is unknown"
        return Blocker("NoPrice", detail, "add its type, zone and capacity type to the catalog")
    detail = f"the cheapest replacement, {machines} at {price - saved:.4g}/h against {price:.4g}/h, saves"
    if saved <= 1e-9:
        return Blocker("NoSaving", f"{detail} nothing", "lower its pods' requests, or allow cheaper instance types")
    if saved < settings.min_saving * price:
        share = f"{saved / price:.1%}, below {settings.min_saving:.1%}"
        return Blocker("NoSaving", f"{detail} {share}", "lower --min-saving")
    return Blocker("NoSaving", f"{detail} less than {for_moves:.4g}/h for moving {pods} pods", "lower --move-cost")


def is_small(state: ClusterState) -> bool:
    return len(state.nodes) <= _SMALL_CLUSTER


def disruption_cost(pods: Iterable[Pod]) -> float:
    """Of one node, as the Balanced policy counts it."""
    costs = (1 + pod.wishes.deletion_cost / 2**27 + pod.priority / 2**25 for pod in pods if pod.needs_a_place)
    return 1 + sum(min(max(cost, 0), 10) for cost in costs)


def balance_blocker(
    state: ClusterState, nodes: Sequence[Node], saved: float, totals: Mapping[str, tuple[float, float]]
) -> Blocker | None:
    """`totals` has the price and the disruption cost of each Balanced pool."""
    for pool, (pool_price, pool_cost) in totals.items():
        if own := [node for node in nodes if pool in state.fleet.pool_names(node)]:
            share = saved * price_of(state, own) / (price_of(state, nodes) or 1)
            cost = sum(disruption_cost(state.occupancy.pods_on(node.name)) for node in own)
            score = (share / pool_price) / (cost / pool_cost) if share > 0 and pool_price > 0 else 0.0
            if score < _BALANCED_THRESHOLD:
                detail = f"the saving is small for the disruption: pool {pool} is Balanced and scores it {score:.2f}"
                return Blocker("Balanced", f"{detail}, below {_BALANCED_THRESHOLD}", "use WhenEmptyOrUnderutilized")
    return None


def purse_for(
    state: ClusterState,
    settings: Settings,
    market: Market,
    nodes: Sequence[Node],
    reason: Reason,
    promised: Iterable[Replacement] = (),
    shunned: Mask | None = None,
) -> Purse:
    """What may be launched in place of these nodes. `promised` are launches that are planned and not yet admitted."""
    fleet = state.fleet
    own_pools = [pool for node in nodes if (pool := fleet.pool_of(node))]
    allowed = market.table.present & (OFFERINGS not in state.stale)
    if shunned is not None:
        allowed &= ~shunned
    for key in state.setbacks.resting_of("offering"):
        allowed &= ~market.from_stock(key)
    for pool in fleet.pools.values():
        if (pool.replicas is not None and pool not in own_pools) or _closed(state, pool):
            allowed &= ~market.of_pool(pool.name)
    if reason is Reason.UNDERUTILIZED:
        allowed &= market.priced & (market.weight >= max((pool.weight for pool in own_pools), default=0))
        if any(node.capacity_type == RESERVED for node in nodes):
            allowed &= market.of_capacity_type(RESERVED)
        if not settings.spot_to_spot and any(node.capacity_type == SPOT for node in nodes):
            allowed &= ~market.of_capacity_type(SPOT)
    coming = [*promised, *(a.replacement for a in state.commitments.arrivals.values() if not a.provider_id)]
    headroom = {pool.name: _headroom(state, pool, nodes, promised) for pool in fleet.pools.values() if pool.limits}
    return Purse(market, allowed, headroom, Counter(stock_of(replacement.offering) for replacement in coming))


def _closed(state: ClusterState, pool: NodePool) -> bool:
    return pool.paused or pool.name in state.control.paused_pools or bool(state.setbacks.resting(("pool", pool.name)))


def _headroom(
    state: ClusterState, pool: NodePool, nodes: Sequence[Node], promised: Iterable[Replacement]
) -> Counter[str]:
    """The nodes being replaced do not count, or a pool at its limit could never drift. One over it launches nothing."""
    fleet, usage = state.fleet, state.fleet.usage(pool.name)
    unseen = (a.replacement for a in state.commitments.arrivals.values() if not fleet.nodes_of(a.provider_id))
    for replacement in (*promised, *unseen):
        if replacement.pool == pool.name:
            usage.update({**planned_node(replacement, pool, fleet.catalog).capacity, "nodes": 1})
    if pool.replicas is None and all(usage[resource] <= limit for resource, limit in pool.limits.items()):
        for node in nodes:
            if pool.name in fleet.pool_names(node):
                usage.subtract({**node.capacity, "nodes": 1})
    return Counter({resource: limit - usage[resource] for resource, limit in pool.limits.items()})
