"""The end state that consolidation aims at: which nodes stay, judged by sums and not pod by pod."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ebbtide.model import keys
from ebbtide.model.offering import RESERVED
from ebbtide.model.pod import NodeRules, Shape
from ebbtide.policy.workshop import Workshop
from ebbtide.scheduling.market import TYPICAL_PRICES, typical_price
from ebbtide.scheduling.node_filters import node_mask
from ebbtide.scheduling.prices import shadow_prices
from ebbtide.scheduling.work import Work
from ebbtide.state.layout import Layout
from ebbtide.state.node_table import Amounts, Mask

import os

_P = lambda n, d: float(os.environ.get(n, d))
_MOST_KINDS = 32
_GAP = _P("GAP", 0.5)
"""What stays unused on a full node, in average pods."""
_SELECTIVITY = _P("SEL", 1.3)
"""How far the mix of pods that land on a node can lean from the cluster's mix."""
_ZONE_MARGIN = 1.5
"""Pods tied to a zone compete there with pods that could have gone anywhere."""
_NEW_NODE_WASTE = _P("NEW", 1.04)
_STICKINESS = _P("STICK", 0.03)
"""A node that pods already avoid stays in the plan unless another is better by this much."""


@dataclass(frozen=True, slots=True)
class Blueprint:
    surplus: list[str]
    """The nodes to empty, those with the largest pods first: room for large pods is the first to run out."""
    waste: dict[str, float]
    """For each candidate, its price less what its pods are worth and what moving them costs, as a share of it."""


class _Census:
    """Requests summed by row, and by row for each kind of pod that only some nodes suit."""

    def __init__(self, layout: Layout) -> None:
        self.resources = sorted(
            name for name, amounts in layout.allocatable.items() if (amounts > layout.free[name]).any()
        )
        self.load = np.zeros((len(layout.pods), len(self.resources)))
        self.bulk = np.zeros(len(layout.pods))
        self.moving = np.zeros(len(layout.pods))
        self.kinds: dict[tuple[NodeRules, str], dict[int, Amounts]] = {}

    def average(self) -> Amounts:
        """One pod's request of the resources that every pod uses, and nothing of the others."""
        common = np.array([name in ("cpu", "memory", "pods") for name in self.resources])
        average: Amounts = self.load.sum(axis=0) / self.moving.sum() * common
        return average

    def gap(self) -> Amounts:
        return _GAP * self.average()

    def count(self, layout: Layout, row: int) -> None:
        shapes = [pod.shape for pod in layout.pods[row] if pod.needs_a_place]
        if not shapes:
            return
        needs = np.array([[shape.requests.get(name, 0) for name in self.resources] for shape in shapes], dtype=float)
        self.load[row], self.moving[row] = needs.sum(axis=0), len(shapes)
        sizes = [max(shape.scored[0] / 1000, shape.scored[1] / 2**32) for shape in shapes]
        self.bulk[row] = sum(size * size for size in sizes) / (sum(sizes) or 1)
        zone = layout.table.node(row).labels.get(keys.ZONE, "")
        members: dict[tuple[NodeRules, str], list[int]] = {}
        for index, shape in enumerate(shapes):
            members.setdefault((shape.rules, zone if _tied_to_zone(shape) else ""), []).append(index)
        for kind, indexes in members.items():
            self.kinds.setdefault(kind, {})[row] = needs[indexes].sum(axis=0) * (_ZONE_MARGIN if kind[1] else 1)


def _tied_to_zone(shape: Shape) -> bool:
    return bool(shape.claims) or any(spread.topology_key == keys.ZONE for spread in shape.spreads)


def draw_blueprint(workshop: Workshop, candidates: Collection[str], avoided: Collection[str]) -> Work[Blueprint]:
    """Give up the nodes that are the worst value when full, for as long as the others can take their pods.

    A node goes even beyond that if a new one would hold its pods for clearly less.
    """
    stage, state = workshop.stage, workshop.stage.state
    layout, census = stage.layout, _Census(stage.layout)
    rows = [layout.table.row_of[name] for name in candidates]
    for row in rows:
        yield 40 + 3 * len(layout.pods[row])
        census.count(layout, row)
    if not census.moving.any():
        return Blueprint([], {})
    yield 1000
    values, launchable = _values(workshop, census)
    slack = _slack(layout, census) * (stage.open_rows() & ~layout.leaving)[:, None]
    masks, needs = yield from _constraints(layout, census, rows)
    spare = masks.astype(float) @ slack
    move_cost, ranked, waste = stage.settings.move_cost * _P("LAM", 1), [], {}
    held, full = census.load @ values, (census.load + slack) @ values
    for index, row in enumerate(rows):
        yield 5
        node = layout.table.node(row)
        price = state.fleet.price(node) or typical_price(node.allocatable) or 1e-9
        net = (0.0 if node.capacity_type == RESERVED else price) - move_cost * census.moving[row]
        waste[node.name] = (net - held[row]) / price
        ranked.append((-net / max(full[row], 1e-9) - _STICKINESS * (node.name in avoided), node.name, index, row))
    surplus = []
    for negated, name, index, row in sorted(ranked):
        yield 15
        after = spare - needs[index] - np.outer(masks[:, row], slack[row])
        fits = bool(((after >= 0) | (after >= spare)).all())
        if fits or (launchable and -negated > _NEW_NODE_WASTE + stage.settings.min_saving * _P("MS", 1)):
            surplus.append((-census.bulk[row], name))
            spare = after
    return Blueprint([name for _, name in sorted(surplus)], waste)


def _values(workshop: Workshop, census: _Census) -> tuple[Amounts, bool]:
    """The price of a unit of each resource, and whether it comes from machines that can be launched."""
    market = workshop.market
    if not market.priced.any():
        return np.array([TYPICAL_PRICES.get(name, 0.0) for name in census.resources]), False
    room = np.array([market.room(name)[market.priced] for name in census.resources]).T
    room = np.maximum(room - census.gap(), 0)
    return shadow_prices(room, market.price[market.priced], census.load.sum(axis=0)), True


def _slack(layout: Layout, census: _Census) -> Amounts:
    """The room on each row that pods can be expected to fill: CPU is no use where the memory is gone."""
    average = census.average()
    common = average > 0
    free = np.maximum(np.array([layout.free[name] for name in census.resources]).T - census.gap(), 0)
    pods = (free[:, common] / average[common]).min(axis=1)
    slack: Amounts = np.where(
        common, np.minimum(free, np.outer(pods, average) * _SELECTIVITY), free * (pods > 0)[:, None]
    )
    return slack


def _constraints(layout: Layout, census: _Census, rows: list[int]) -> Work[tuple[Mask, Amounts]]:
    """Sets of rows, and for each candidate what its pods need within each set. The first set is every row."""
    largest = sorted(census.kinds.items(), key=lambda item: -len(item[1]))[:_MOST_KINDS]
    masks = [layout.table.present]
    for (rules, zone), _ in largest:
        yield 50
        mask = node_mask(layout.table, rules)
        masks.append(mask & layout.table.label(keys.ZONE).among([zone]) if zone else mask)
    needs = np.zeros((len(rows), len(masks), len(census.resources)))
    needs[:, 0] = census.load[rows]
    position = {row: index for index, row in enumerate(rows)}
    for mask, ((_, zone), by_row) in zip(masks[1:], largest, strict=True):
        yield 200 + len(by_row)
        indexes, amounts = [position[row] for row in by_row], np.array(list(by_row.values()))
        for wider, ((_, wider_zone), _) in enumerate(largest, start=1):
            if not (mask & ~masks[wider]).any():
                needs[indexes, wider] += amounts / (_ZONE_MARGIN if zone and not wider_zone else 1)
    return np.array(masks), needs
