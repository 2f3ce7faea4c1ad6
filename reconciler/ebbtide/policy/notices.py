"""What follows from an interruption notice, besides its node's drain."""

from collections.abc import Iterable

from ebbtide.model.budget import Budget
from ebbtide.model.node import Node
from ebbtide.model.pool import NodePool
from ebbtide.scheduling.market import Market
from ebbtide.state.cluster import ClusterState
from ebbtide.state.node_table import Mask

_WARNING_LASTS = 600.0


def reclaimed_at(state: ClusterState, node: Node) -> float | None:
    """When the cloud will take the machine. The notice may come while it is leaving for another reason."""
    notice = state.fleet.interruptions.get(node.provider_id)
    return notice.deadline if notice else None


def _sold_as(node: Node) -> tuple[str, str, str]:
    return node.instance_type, node.zone, node.capacity_type


def note_warning(state: ClusterState, node: Node) -> None:
    """The cloud is short of this node's offering, so another machine of it would be warned about in turn."""
    state.setbacks.note(("warning", _sold_as(node)), f"{node.name} got notice", _WARNING_LASTS, longest=_WARNING_LASTS)


def warned_machines(state: ClusterState, market: Market, replacing: Iterable[Node]) -> Mask | None:
    """The offerings warned about lately, and those of the nodes in question however old their notices are."""
    noticed = (node for node in replacing if node.provider_id in state.fleet.interruptions)
    warned = frozenset((*state.setbacks.resting_of("warning"), *map(_sold_as, noticed)))
    if not warned:
        return None
    return market.table.memo(
        ("warned", warned), lambda: market.column([m.offering.key[:3] in warned for m in market.machines]) > 0
    )


def most_at_once(state: ClusterState, pool: NodePool) -> int:
    """How many nodes may be leaving on notices without a deadline. No budget stops them altogether."""
    general = [budget for budget in pool.budgets if budget.reasons is None and not (budget.per or budget.window)]
    return max(1, min(budget.size(len(state.fleet.members(pool.name))) for budget in general or [Budget()]))
