"""Which rows hold the pods that a selector, a host port or a volume is about."""

import copy
from collections.abc import Collection, Hashable
from typing import Self

from ebbtide.model.pod import Pod, Shape
from ebbtide.model.selectors import Labels, Selector, matches
from ebbtide.state.shared import SharedCounts

Tag = tuple[str, str]
_ANY: Tag = ("", "")


def selector_tags(selector: Selector) -> list[Tag]:
    """Tags of which every matching pod has one among its `label_tags`."""
    for requirement in selector:
        if requirement.operator == "In":
            return [(requirement.key, value) for value in dict.fromkeys(requirement.values)]
    return [_ANY]


def label_tags(labels: Labels) -> tuple[Tag, ...]:
    return (*labels.items(), _ANY)


class PodIndex:
    def __init__(self) -> None:
        self.rows: SharedCounts[Shape, int] = SharedCounts()
        self.terminating: SharedCounts[Shape, int] = SharedCounts()
        """The part of `rows` that is on its way out."""
        self.users: SharedCounts[Hashable, tuple[int, Hashable]] = SharedCounts()
        """By port, disk or claim: the row, and how it is used there."""
        self._tagged: SharedCounts[Tag, Shape] = SharedCounts()
        self._repellers: SharedCounts[Tag, Shape] = SharedCounts()
        self._lifted: Shape | None = None
        """The last shape to lose its only pod. It stays tagged, since that pod is usually about to be put down."""

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.rows, twin.terminating, twin.users = self.rows.fork(), self.terminating.fork(), self.users.fork()
        twin._tagged, twin._repellers = self._tagged.fork(), self._repellers.fork()
        return twin

    def count(self, pod: Pod, row: int, change: int) -> None:
        shape = pod.shape
        if shape is self._lifted:
            self._lifted = None
        elif change > 0 and not self.rows[shape]:
            self._tag(shape, 1)
        if not self.rows.add(shape, row, change):
            if self._lifted:
                self._tag(self._lifted, -1)
            self._lifted = shape
        if pod.deleted_at is not None:
            self.terminating.add(shape, row, change)
        for protocol, port, ip in shape.ports:
            self.users.add((protocol, port), (row, ip), change)
        for source, identity, shareable in shape.disks:
            self.users.add((source, identity), (row, shareable), change)
        for claim in shape.claims:
            self.users.add(claim, (row, pod.uid), change)

    def _tag(self, shape: Shape, change: int) -> None:
        for tag in (*label_tags(shape.labels), ("", shape.namespace)):
            self._tagged.add(tag, shape, change)
        for term in shape.anti_affinity:
            for tag in selector_tags(term.selector) if term.selector is not None else ():
                self._repellers.add(tag, shape, change)

    def selected(self, selector: Selector | None, namespace: str | None = None) -> list[Shape]:
        """The placed shapes that match, in one namespace or in all."""
        if selector is None:
            return []
        fewest: Collection[Shape] = self._tagged["", namespace or ""]
        for requirement in selector:
            if len(fewest) <= 2:
                break
            if requirement.operator == "In":
                key, values = requirement.key, requirement.values
                if len(values) == 1:
                    fewest = min(fewest, self._tagged[key, values[0]], key=len)
                    continue
                groups = [self._tagged[key, value] for value in dict.fromkeys(values)]
                if sum(map(len, groups)) < len(fewest):
                    fewest = [shape for group in groups for shape in group]
        return [
            shape
            for shape in fewest
            if shape is not self._lifted and namespace in (None, shape.namespace) and matches(selector, shape.labels)
        ]

    def possible_repellers(self, labels: Labels) -> list[Shape]:
        """Placed shapes with an anti-affinity that might match these labels. One may come twice."""
        return [shape for tag in label_tags(labels) for shape in self._repellers[tag] if shape is not self._lifted]
