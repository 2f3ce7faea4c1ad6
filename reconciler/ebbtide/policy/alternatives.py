"""What else a cloud could launch in place of a chosen machine, and whether that is enough of a choice."""

from collections.abc import Iterable, Sequence

from ebbtide.model.node import Node
from ebbtide.model.offering import SPOT
from ebbtide.model.outcome import Blocker, Replacement
from ebbtide.model.pool import NodePool
from ebbtide.scheduling.market import Machine, Market, Purse
from ebbtide.scheduling.packing import Bin, holds
from ebbtide.settings import Settings


def alternatives_to(market: Market, purse: Purse, chosen: Bin, leeway: float) -> list[Machine]:
    """The pool's machines that hold the same pods and cost less than `leeway` more, cheapest first."""
    pool, offering, _ = market.machines[chosen.row]
    options = holds(market, chosen.wants) & purse.affordable() & market.of_pool(pool.name)
    options &= market.price < market.price[chosen.row] + leeway
    if offering.capacity_type == SPOT:
        options &= market.of_capacity_type(SPOT)
    return [market.machines[row] for row in sorted(options.nonzero()[0].tolist(), key=market.price.__getitem__)]


def variety_blocker(
    settings: Settings, pool: NodePool, launch: Replacement, machines: Sequence[Machine], consolidated: Iterable[Node]
) -> Blocker | None:
    for requirement in pool.requirements:
        values = {machine.labels.get(requirement.key) for machine in machines} - {None}
        if len(values) < requirement.min_values:
            detail = f"a launch could choose among {len(values)} values of {requirement.key}"
            remedy = "allow more of them, or lower minValues"
            return Blocker("MinValues", f"{detail}, and minValues is {requirement.min_values}", remedy)
    # With few types to choose from, the cheapest is the one about to be reclaimed, and the node churns.
    types = len({machine.offering.instance_type for machine in machines})
    spot_to_spot = launch.offering.capacity_type == SPOT and any(node.capacity_type == SPOT for node in consolidated)
    if spot_to_spot and types < settings.spot_diversity:
        detail = f"{types} cheaper spot types would do, and spot-to-spot needs {settings.spot_diversity}"
        return Blocker("SpotDiversity", detail, "allow more types, or lower --spot-diversity")
    return None
