"""The end state that consolidation aims at: which nodes stay, judged by sums and not pod by pod."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from ebbtide.model import keys
from ebbtide.model.offering import RESERVED
from ebbtide.model.pod import NodeRules
from ebbtide.policy.workshop import Workshop
from ebbtide.scheduling.market import TYPICAL_PRICES, typical_price
from ebbtide.scheduling.node_filters import node_mask
from ebbtide.scheduling.prices import shadow_prices
from ebbtide.scheduling.work import Work
from ebbtide.state.layout import Layout
from ebbtide.state.node_table import Amounts, Mask

_MOST_KINDS = 32
_GAP = 0.3
"""What stays unused on a full node, in average pods."""
_SELECTIVITY = 1.15
"""How far the mix of pods that land on a node can lean from the cluster's mix."""
_ZONE_MARGIN = 1.5
"""Pods tied to a zone compete there with pods that could have gone anywhere."""
_NEW_NODE_WASTE = 1.04
_LONG_WAY, _PLENTY_OF_ROOM = 100, 0.3
_STICKINESS = 0.03
"""A node that pods already avoid stays in the plan unless another is worse by this much."""

_Kind = tuple[NodeRules, str]
"""Pods that the same nodes suit: their rules, and the zone that they are tied to, if any."""


@dataclass(frozen=True, slots=True)
class Blueprint:
    surplus: list[str] = field(default_factory=list)
    """The nodes to empty, those with the largest pods first: room for large pods is the first to run out.

    While that is a long way off, those that save most for each pod moved come first.
    """
    waste: dict[str, float] = field(default_factory=dict)
    """For each candidate, its price less what its pods are worth and what moving them costs, as a share of it."""
    lacking: float = 0.0
    """For how many average pods the nodes that stay have no room."""
    potential: float = 0.0
    """The share of the candidates' price that a perfect packing of their pods would save."""


class _Census:
    """The requests of the candidates' movable pods, summed by row, and by row for each kind of pod."""

    def __init__(self, layout: Layout) -> None:
        self.resources = sorted(name for name, total in layout.allocatable.items() if (total > layout.free[name]).any())
        self.load = np.zeros((len(layout.pods), len(self.resources)))
        self.bulk = np.zeros(len(layout.pods))
        """How large the pods that make up most of the load are."""
        self.kinds: dict[_Kind, dict[int, list[float]]] = {}

    def count(self, layout: Layout, row: int) -> None:
        zone, squares, sizes = layout.table.node(row).zone, 0.0, 0.0
        members: dict[_Kind, list[list[int]]] = {}
        for pod in layout.pods[row]:
            if pod.needs_a_place:
                shape, request = pod.shape, pod.shape.requests.get
                tied = shape.claims or (shape.spreads and any(s.topology_key == keys.ZONE for s in shape.spreads))
                need = [request(name, 0) for name in self.resources]
                members.setdefault((shape.rules, zone if tied else ""), []).append(need)
                size = shape.scored[0] / 1000 + shape.scored[1] / 2**32
                squares, sizes = squares + size * size, sizes + size
        for kind, needs in members.items():
            total = self.kinds.setdefault(kind, {})[row] = [float(sum(column)) for column in zip(*needs, strict=True)]
            self.load[row] += total
        self.bulk[row] = squares / (sizes or 1)

    def moving(self) -> Amounts:
        return self.load[:, self.resources.index("pods")]

    def average(self) -> Amounts:
        """One pod's request of the resources that every pod uses, and nothing of the others."""
        common = np.array([name in ("cpu", "memory", "pods") for name in self.resources])
        average: Amounts = self.load.sum(axis=0) / self.moving().sum() * common
        return average


def draw_blueprint(workshop: Workshop, candidates: Sequence[str], avoided: Collection[str]) -> Work[Blueprint]:
    """Give up the nodes that are the worst value when full, for as long as the others can take their pods.

    A node goes even beyond that if a new one would hold its pods for clearly less.
    """
    stage, fleet = workshop.stage, workshop.stage.state.fleet
    layout, census = stage.layout, _Census(stage.layout)
    rows, prices, prepaid = [], [], []
    for name in candidates:
        node = layout.table.node(row := layout.table.row_of[name])
        yield 20 + 3 * len(layout.pods[row])
        census.count(layout, row)
        rows.append(row)
        prices.append(fleet.price(node) or typical_price(node.allocatable) or 1e-9)
        prepaid.append(node.capacity_type == RESERVED)
    if not census.kinds:
        return Blueprint()
    yield 1000
    values, launchable = _values(workshop, census)
    slack = _slack(layout, census) * stage.lasting_rows()[:, None]
    masks, needs = yield from _constraints(layout, census, rows)
    spare = masks.astype(float) @ slack
    net = np.where(prepaid, 0, prices) - stage.settings.move_cost * census.moving()[rows]
    waste = (net - census.load[rows] @ values) / prices
    dearness = net / np.maximum((census.load[rows] + slack[rows]) @ values, 1e-9)
    dearness += _STICKINESS * np.array([name in avoided for name in candidates])
    outclassed = (dearness > _NEW_NODE_WASTE + stage.settings.min_saving) & launchable
    surplus = []
    for index in np.argsort(-dearness, kind="stable").tolist():
        yield 20
        after = spare - needs[index] - np.outer(masks[:, rows[index]], slack[rows[index]])
        if outclassed[index] or ((after >= 0) | (after >= spare)).all():
            surplus.append(index)
            spare = after
    kept = np.delete(rows, surplus)
    room, held = slack[kept].sum(axis=0) @ values, census.load[kept].sum(axis=0) @ values
    early = len(surplus) > _LONG_WAY and room > _PLENTY_OF_ROOM * (room + held)
    urgency = (np.array(prices) / np.maximum(census.moving()[rows], 1) if early else census.bulk[rows]).tolist()
    surplus.sort(key=lambda index: -urgency[index])
    average = census.average()
    lacking = float((-spare[0][average > 0] / average[average > 0]).max())
    yield 1000
    potential = 1 - float(census.load.sum(axis=0) @ values) / sum(prices)
    wastes = dict(zip(candidates, waste.tolist(), strict=True))
    return Blueprint([candidates[index] for index in surplus], wastes, lacking, potential)


def _values(workshop: Workshop, census: _Census) -> tuple[Amounts, bool]:
    """The price of a unit of each resource, and whether it comes from machines that can be launched."""
    market = workshop.market
    if not market.priced.any():
        return np.array([TYPICAL_PRICES.get(name, 0.0) for name in census.resources]), False
    room = np.array([market.room(name)[market.priced] for name in census.resources]).T
    room = np.maximum(room - _GAP * census.average(), 0)
    return shadow_prices(room, market.price[market.priced], census.load.sum(axis=0)), True


def _slack(layout: Layout, census: _Census) -> Amounts:
    """The room on each row that pods can be expected to fill: CPU is no use where the memory is gone."""
    average = census.average()
    common = average > 0
    free = np.maximum(np.array([layout.free[name] for name in census.resources]).T - _GAP * average, 0)
    pods = (free[:, common] / average[common]).min(axis=1)
    mixed = np.minimum(free, np.outer(pods, average) * _SELECTIVITY)
    slack: Amounts = np.where(common, mixed, free * (pods > 0)[:, None])
    return slack


def _constraints(layout: Layout, census: _Census, rows: list[int]) -> Work[tuple[Mask, Amounts]]:
    """Sets of rows, and for each candidate what its pods need within each set. The first set is every row."""
    largest = sorted(census.kinds.items(), key=lambda item: -len(item[1]))[:_MOST_KINDS]
    masks = [layout.table.present]
    for (rules, zone), _ in largest:
        yield 50
        mask = node_mask(layout.table, rules)
        masks.append(mask & layout.table.label(keys.ZONE).among([zone]) if zone else mask)
    needs = np.zeros((len(layout.pods), len(masks), len(census.resources)))
    needs[:, 0] = census.load
    for mask, (_, by_row) in zip(masks[1:], largest, strict=True):
        yield 100 + len(by_row)
        holders, amounts = np.fromiter(by_row, dtype=np.intp), np.array(list(by_row.values()))
        for wider, ((_, zone), _) in enumerate(largest, start=1):
            yield 10 + len(by_row) // 20
            if not (mask & ~masks[wider]).any():
                needs[holders, wider] += amounts * (_ZONE_MARGIN if zone else 1)
    return np.array(masks), needs[rows]
