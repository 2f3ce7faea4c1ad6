"""Which rows hold the pods that a selector, a host port or a volume is about."""

import copy
from collections.abc import Hashable, Iterable, Iterator
from typing import Self

from ebbtide.model.pod import Pod, Shape
from ebbtide.model.selectors import Labels, Selector, matches
from ebbtide.state.shared import SharedCounts

Tag = tuple[str, str]
_ANY: Tag = ("", "")


def selector_tags(selector: Selector) -> list[Tag]:
    """Tags of which every matching pod has one among its `label_tags`."""
    for key, operator, values, _ in selector:
        if operator == "In":
            return [(key, value) for value in dict.fromkeys(values)]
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

    def fork(self) -> Self:
        twin = copy.copy(self)
        for name, counts in vars(self).items():
            setattr(twin, name, counts.fork())
        return twin

    def count(self, pod: Pod, row: int, change: int) -> None:
        shape = pod.shape
        was_known = bool(self.rows[shape])
        if bool(self.rows.add(shape, row, change)) != was_known:
            for tag in (*label_tags(shape.labels), ("", shape.namespace)):
                self._tagged.add(tag, shape, change)
            for term in shape.anti_affinity:
                for tag in selector_tags(term.selector) if term.selector is not None else ():
                    self._repellers.add(tag, shape, change)
        if pod.deleted_at is not None:
            self.terminating.add(shape, row, change)
        for protocol, port, ip in shape.ports:
            self.users.add((protocol, port), (row, ip), change)
        for source, identity, shareable in shape.disks:
            self.users.add((source, identity), (row, shareable), change)
        for claim in shape.claims:
            self.users.add(claim, (row, pod.uid), change)

    def selected(self, selector: Selector | None, namespace: str | None = None) -> list[Shape]:
        """The placed shapes that match, in one namespace or in all."""
        if selector is None:
            return []
        fewest: Iterable[Shape] = self._tagged["", namespace or ""]
        size = len(self._tagged["", namespace or ""])
        for key, operator, values, _ in selector:
            if operator == "In":
                groups = [self._tagged[key, value] for value in dict.fromkeys(values)]
                if (total := sum(map(len, groups))) < size:
                    fewest, size = [shape for group in groups for shape in group], total
                if size <= 2:
                    break
        return [s for s in fewest if namespace in (None, s.namespace) and matches(selector, s.labels)]

    def possible_repellers(self, labels: Labels) -> Iterator[Shape]:
        """Placed shapes with an anti-affinity that might match these labels. One may come twice."""
        for tag in label_tags(labels):
            yield from self._repellers[tag]
