"""Which of the nodes that fit kube-scheduler's default profile would choose."""

import math
from random import Random

import numpy as np

from ebbtide.model import keys
from ebbtide.model.pod import Shape
from ebbtide.model.selectors import tolerates
from ebbtide.scheduling.topology import selected_by, spread_members
from ebbtide.state.layout import Layout
from ebbtide.state.node_table import Amounts, Rows

# Plugin weights times the 100 points that each plugin can give.
_TAINTS, _NODE_AFFINITY, _SPREAD, _POD_AFFINITY = 300, 200, 200, 200
_FEW, _VERY_MANY, _DRAWS = 8, 100, 4
_NO_ROWS = np.zeros(0, dtype=np.intp)


def likeliest(layout: Layout, shape: Shape, rows: Rows, chance: Random) -> int:
    """`chance` stands for what cannot be known: where the scheduler starts looking, and how it breaks ties."""
    rows = _sample(rows, len(layout.table.row_of), chance)
    if len(rows) == 1:
        return int(rows[0])
    scores = _resource_scores(layout, shape, rows)
    for plugin in (_taint_scores, _spread_scores, _node_affinity_scores, _pod_affinity_scores):
        if (more := plugin(layout, shape, rows)) is not None:
            scores += more
    best: list[int] = rows[scores == scores[scores.argmax()]].tolist()
    if len(best) <= _FEW:  # so that a close call does not depend on the order in which nodes were first seen
        best.sort(key=lambda row: layout.table.node(row).name)
    return best[int(chance.random() * len(best))]


def likely(layout: Layout, shape: Shape, rows: Rows, chance: Random) -> int:
    """Like `likeliest`, but among very many nodes just the emptiest of a few.

    There the scheduler's own choice is a lottery, and any roomy node shows as well that the pod has a place.
    """
    if len(rows) < _VERY_MANY:
        return likeliest(layout, shape, rows, chance)
    used, size = layout.scored_cpu.item, layout.allocatable["cpu"].item
    drawn: list[int] = [rows.item(int(chance.random() * len(rows))) for _ in range(_DRAWS)]
    return min(drawn, key=lambda row: used(row) / (size(row) or 1))


def _sample(rows: Rows, nodes: int, chance: Random) -> Rows:
    """In a large cluster the scheduler stops looking once it has found enough nodes."""
    enough = max(100, nodes * max(5, 50 - nodes // 125) // 100)
    if len(rows) <= enough:
        return rows
    start = int(chance.random() * len(rows))
    end = start + enough
    return rows[start:end] if end <= len(rows) else np.concatenate((rows[start:], rows[: end - len(rows)]))


def _resource_scores(layout: Layout, shape: Shape, rows: Rows) -> Amounts:
    """LeastAllocated and BalancedAllocation."""
    cpu = np.maximum(layout.allocatable["cpu"][rows], 1.0)
    memory = np.maximum(layout.allocatable["memory"][rows], 1.0)
    used = (layout.scored_cpu[rows] + float(shape.scored[0])) / cpu
    used += (layout.scored_memory[rows] + float(shape.scored[1])) / memory
    imbalance = (layout.free["cpu"][rows] - float(shape.requests.get("cpu", 0))) / cpu
    imbalance -= (layout.free["memory"][rows] - float(shape.requests.get("memory", 0))) / memory
    scores: Amounts = np.floor(used * -50.0) + np.floor(np.abs(imbalance) * -50.0)
    return scores


def _taint_scores(layout: Layout, shape: Shape, rows: Rows) -> Amounts | None:
    tolerations = shape.rules.tolerations

    def compute() -> tuple[Amounts, bool]:
        counts = layout.table.count_taints(lambda t: t.effect == "PreferNoSchedule" and not tolerates(tolerations, t))
        return counts, bool(counts.any())

    counts, anywhere = layout.table.memo(("disliked", tolerations), compute)
    return _scaled(counts[rows], -_TAINTS) if anywhere else None


def _scaled(points: Amounts, most: float) -> Amounts | None:
    top = float(points[points.argmax()])
    return points * (most / top) if top > 0 else None


def _spread_scores(layout: Layout, shape: Shape, rows: Rows) -> Amounts | None:
    crowding, base, selector = None, 0.0, None
    homes: Rows = _NO_ROWS
    for spread in shape.soft_spreads:
        base += spread.max_skew - 1
        if spread.selector is not selector:  # the scheduler's two built-in constraints share theirs
            selector, members = spread.selector, spread_members(layout, shape, spread)
            homes = np.array([row for row, pods in members for _ in range(pods)], dtype=np.intp)
        if not len(homes):
            continue
        column = layout.table.label(spread.topology_key)
        by_domain = np.bincount(column.codes[homes], minlength=len(column.code_of))
        by_domain[0] = 0
        domains = len(rows) if spread.topology_key == keys.HOSTNAME else min(len(rows), len(by_domain) - 1)
        points = by_domain[column.codes[rows]] * math.log(domains + 2)
        crowding = points if crowding is None else crowding + points
    return None if crowding is None else _scaled(np.rint(crowding + base), -_SPREAD)


def _node_affinity_scores(layout: Layout, shape: Shape, rows: Rows) -> Amounts | None:
    if not shape.preferred_nodes:
        return None

    def compute() -> Amounts:
        points = np.zeros(len(layout.pods))
        for weight, term in shape.preferred_nodes:
            points += weight * layout.table.matching_any([term])
        return points

    return _scaled(layout.table.memo(("preferred", shape.preferred_nodes), compute)[rows], _NODE_AFFINITY)


def _pod_affinity_scores(layout: Layout, shape: Shape, rows: Rows) -> Amounts | None:
    if not shape.preferred_pods:
        return None
    points = np.zeros(len(rows))
    for weight, term in shape.preferred_pods:
        column = layout.table.label(term.topology_key)
        by_domain = np.zeros(len(column.code_of))
        for other in selected_by(layout, term):
            for row, pods in layout.index.rows[other].items():
                by_domain[column.codes[row]] += weight * pods
        by_domain[0] = 0
        points += by_domain[column.codes[rows]]
    return _scaled(points - points.min(), _POD_AFFINITY)
