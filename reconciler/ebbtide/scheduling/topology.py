"""The filters that depend on where other pods are: topology spread and inter-pod affinity."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from ebbtide.model.node import Node
from ebbtide.model.pod import PodTerm, Shape, Spread
from ebbtide.model.selectors import Requirement, matches
from ebbtide.scheduling.node_filters import (
    affinity_mask,
    affinity_rejection,
    ignores_our_taint,
    named_rows,
    taint_rejection,
    tolerated_mask,
)
from ebbtide.scheduling.rules import LabelRule, requiring
from ebbtide.state.layout import Layout
from ebbtide.state.node_table import Mask


def term_selects(layout: Layout, term: PodTerm, shape: Shape) -> bool:
    if term.selector is None or not matches(term.selector, shape.labels):
        return False
    if shape.namespace in term.namespaces:
        return True
    labels = layout.facts.namespaces.data.get(shape.namespace) or {"kubernetes.io/metadata.name": shape.namespace}
    return term.namespace_selector is not None and matches(term.namespace_selector, labels)


def selected_by(layout: Layout, term: PodTerm) -> list[Shape]:
    if term.namespace_selector is None and len(term.namespaces) == 1:
        return layout.index.selected(term.selector, term.namespaces[0])
    return [shape for shape in layout.index.selected(term.selector) if term_selects(layout, term, shape)]


def _domains(layout: Layout, shapes: Iterable[Shape], key: str) -> tuple[str, ...]:
    node = layout.table.node
    found = (node(row).labels.get(key) for shape in shapes for row in layout.index.rows[shape])
    return tuple(value for value in found if value is not None)


def attracts(layout: Layout, shape: Shape, other: Shape) -> bool:
    return all(term_selects(layout, term, other) for term in shape.affinity)


def repelling_keys(layout: Layout, one: Shape, other: Shape) -> Iterator[str]:
    """The topology keys by which either keeps the other away."""
    for first, second in ((one, other), (other, one)):
        yield from (term.topology_key for term in first.anti_affinity if term_selects(layout, term, second))


def repulsion_rules(layout: Layout, shape: Shape) -> Iterator[LabelRule]:
    for term in shape.anti_affinity:
        if taken := _domains(layout, selected_by(layout, term), term.topology_key):
            yield _avoiding(term.topology_key, taken, "a pod that its anti-affinity matches")
    for resident in layout.index.possible_repellers(shape.labels):
        if resident is shape:  # its own terms, just handled
            continue
        for term in resident.anti_affinity:
            if term_selects(layout, term, shape) and (taken := _domains(layout, [resident], term.topology_key)):
                yield _avoiding(term.topology_key, taken, "a pod whose anti-affinity repels it")


def _avoiding(key: str, taken: tuple[str, ...], what: str) -> LabelRule:
    return requiring(
        "InterPodAffinity", lambda node: f"{key}={node.labels[key]} has {what}", Requirement(key, "NotIn", taken)
    )


def attraction_rules(layout: Layout, shape: Shape) -> Iterator[LabelRule]:
    wanted = partial(attracts, layout, shape)
    partners = list(filter(wanted, selected_by(layout, shape.affinity[0])))
    domains = {term.topology_key: _domains(layout, partners, term.topology_key) for term in shape.affinity}
    first_of_its_kind = not any(domains.values()) and wanted(shape)
    for key, values in domains.items():
        requirement = Requirement(key, "Exists") if first_of_its_kind else Requirement(key, "In", values)
        yield requiring("InterPodAffinity", partial(_lonely, key), requirement)


def _lonely(key: str, node: Node) -> str:
    if key not in node.labels:
        return f"its pod affinity needs the label {key}"
    return f"{key}={node.labels[key]} has no pod that its pod affinity matches"


def spread_rules(layout: Layout, shape: Shape) -> Iterator[LabelRule]:
    for spread in shape.spreads:
        named = named_rows(layout.table, shape.rules) if spread.honor_affinity else None
        counts, domains = _census(layout, shape, spread) if named is None else _census_of(named, layout, shape, spread)
        fewest = min(counts.values()) if len(counts) == domains >= spread.min_domains else 0
        itself = spread.selector is not None and matches(spread.selector, shape.labels)
        skews = {value: pods + itself - fewest for value, pods in counts.items()}
        yield requiring(
            "PodTopologySpread",
            partial(_skewed, spread, skews),
            Requirement(spread.topology_key, "Exists"),
            Requirement(spread.topology_key, "NotIn", tuple(v for v, skew in skews.items() if skew > spread.max_skew)),
        )


def spread_members(layout: Layout, shape: Shape, spread: Spread) -> Iterator[tuple[int, int]]:
    """Rows, each with a number of pods that the constraint counts there."""
    for member in layout.index.selected(spread.selector or None, shape.namespace):
        terminating = layout.index.terminating[member]
        for row, pods in layout.index.rows[member].items():
            if living := pods - terminating.get(row, 0):
                yield row, living


def _census(layout: Layout, shape: Shape, spread: Spread) -> tuple[dict[str, int], int]:
    """The pods in each domain that has any, and the number of domains."""
    counted, domains = _counted_nodes(layout, shape, spread)
    counts: dict[str, int] = {}
    for row, pods in spread_members(layout, shape, spread):
        if counted[row]:
            value = layout.table.node(row).labels[spread.topology_key]
            counts[value] = counts.get(value, 0) + pods
    return counts, domains


def _census_of(named: list[int], layout: Layout, shape: Shape, spread: Spread) -> tuple[dict[str, int], int]:
    """The same where only the nodes that PreFilter named can count, without a look at the others."""
    counts: dict[str, int] = {}
    for row in named:
        node = layout.table.node(row)
        if any(other.topology_key not in node.labels for other in shape.spreads):
            continue
        repelled = spread.honor_taints and taint_rejection(shape.rules, node, leaving=bool(layout.leaving[row]))
        if not repelled and not affinity_rejection(shape.rules, node):
            peers = (p.shape for p in layout.pods[row] if p.deleted_at is None and p.shape.namespace == shape.namespace)
            pods = sum(matches(spread.selector, peer.labels) for peer in peers) if spread.selector else 0
            value = node.labels[spread.topology_key]
            counts[value] = counts.get(value, 0) + pods
    return counts, len(counts)


def _counted_nodes(layout: Layout, shape: Shape, spread: Spread) -> tuple[Mask, int]:
    table, keys = layout.table, tuple(other.topology_key for other in shape.spreads)

    def with_domains(mask: Mask) -> tuple[Mask, int]:
        return mask, int(np.count_nonzero(np.bincount(table.label(spread.topology_key).codes[mask])))

    def compute() -> tuple[Mask, int]:
        mask = table.matching(tuple(Requirement(key, "Exists") for key in keys))
        if spread.honor_affinity:
            mask &= affinity_mask(table, shape.rules)
        if spread.honor_taints:
            mask &= tolerated_mask(table, shape.rules.tolerations)
        return with_domains(mask)

    key = ("spread", keys, spread.topology_key, spread.honor_affinity, spread.honor_taints, shape.rules)
    counted = table.memo(key, compute)
    if spread.honor_taints and not ignores_our_taint(shape.rules):
        return with_domains(counted[0] & ~layout.leaving)
    return counted


def _skewed(spread: Spread, skews: dict[str, int], node: Node) -> str:
    key = spread.topology_key
    if key not in node.labels:
        return f"its topology spread needs the label {key}"
    return f"the skew over {key} would be {skews[node.labels[key]]} in {node.labels[key]}, above {spread.max_skew}"
