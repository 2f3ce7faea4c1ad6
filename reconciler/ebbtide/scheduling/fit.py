"""Does this pod fit that node, and which nodes does it fit: kube-scheduler's filters."""

from collections.abc import Iterator

import numpy as np

from ebbtide.model.outcome import Rejection
from ebbtide.model.pod import Pod
from ebbtide.model.units import format_quantity
from ebbtide.scheduling.node_filters import ignores_our_taint, named_nodes, node_mask, node_rejection
from ebbtide.scheduling.rules import LabelRule, RowRule
from ebbtide.scheduling.topology import affinity_rules, spread_rules
from ebbtide.scheduling.volumes import volume_rules
from ebbtide.state.layout import Layout
from ebbtide.state.node_table import Mask, NodeTable, Rows


class Fit:
    """One pod's filters against a layout that does not hold the pod. It is void once the layout changes."""

    __slots__ = ("_label_rules", "_row_rules", "layout", "shape")

    def __init__(self, layout: Layout, pod: Pod) -> None:
        self.layout, self.shape = layout, pod.shape
        self._label_rules: list[LabelRule] = []
        self._row_rules: list[RowRule] = []
        if self.shape.claims or self.shape.disks:
            self._label_rules, self._row_rules = volume_rules(layout, pod)
        if self.shape.spreads:
            self._label_rules += spread_rules(layout, self.shape)
        self._label_rules += affinity_rules(layout, self.shape)

    def rejection(self, row: int) -> Rejection | None:
        """Why the pod does not fit this node. PreFilter plays no part, so the real filter is named."""
        layout, node = self.layout, self.layout.table.node(row)
        if rejection := node_rejection(self.shape.rules, node, leaving=bool(layout.leaving[row])):
            return rejection
        if self.shape.ports or self.shape.disks:
            for taken, rejection in self._clashes():
                if taken == row:
                    return rejection
        for resource, amount in self.shape.requests.items():
            if amount > (free := layout.room(resource)[row]):
                needed, left = format_quantity(resource, amount), format_quantity(resource, max(free, 0))
                return Rejection("NodeResourcesFit", f"it needs {needed} of {resource} and {left} is free")
        for rule in self._label_rules:
            if not rule.admits(node):
                return Rejection(rule.filter, rule.detail(node))
        for by_row in self._row_rules:
            if objection := by_row.objection(row):
                return Rejection(by_row.filter, objection)
        return None

    def rows(self, among: Mask | None = None) -> Rows:
        """Every row that the pod fits, in order. Where PreFilter names nodes, no other is visited."""
        layout, shape = self.layout, self.shape
        if (names := named_nodes(shape.rules)) is not None:
            named = sorted(row for name in names if (row := layout.table.row_of.get(name)) is not None)
            fitting = [row for row in named if (among is None or among[row]) and not self.rejection(row)]
            return np.array(fitting, dtype=np.intp)
        mask = self.by_labels(layout.table)
        if among is not None:
            mask &= among
        if not ignores_our_taint(shape.rules):
            mask &= ~layout.leaving
        for resource, amount in shape.requests.items():
            mask &= layout.room(resource) >= amount
        if shape.ports or shape.disks:
            for taken, _ in self._clashes():
                mask[taken] = False
        for rule in self._row_rules:
            for row in (mask & rule.suspects()).nonzero()[0].tolist():
                mask[row] = not rule.objection(row)
        return mask.nonzero()[0]

    def by_labels(self, table: NodeTable) -> Mask:
        """The rows of any table, such as one of machines for sale, whose labels and taints suit the pod."""
        mask = node_mask(table, self.shape.rules).copy()
        for rule in self._label_rules:
            mask &= rule.mask(table)
        return mask

    def _clashes(self) -> Iterator[tuple[int, Rejection]]:
        users = self.layout.index.users
        for protocol, port, ip in self.shape.ports:
            rejection = Rejection("NodePorts", f"host port {port}/{protocol} is taken")
            for row, other in users[protocol, port]:
                if ip == other or "0.0.0.0" in (ip, other):
                    yield row, rejection
        for source, identity, shareable in self.shape.disks:
            rejection = Rejection("VolumeRestrictions", f"another pod uses the disk {identity}")
            for row, other_shareable in users[source, identity]:
                if not (shareable and other_shareable):
                    yield row, rejection
