"""A private copy of the cluster as it will be, on which drains are rehearsed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from random import Random

import numpy as np

from ebbtide.model.outcome import Replacement
from ebbtide.model.pod import Pod, Shape
from ebbtide.policy.availability import surges
from ebbtide.policy.drain_groups import drain_group
from ebbtide.scheduling.market import Market, daemons_for, planned_node
from ebbtide.scheduling.rehearsal import Move, Rehearsal, in_eviction_order, rehearse
from ebbtide.scheduling.work import Work
from ebbtide.settings import Settings
from ebbtide.state.cluster import ClusterState
from ebbtide.state.conditions import drain_sign
from ebbtide.state.layout import Layout
from ebbtide.state.node_table import Mask


def closed_nodes(state: ClusterState) -> set[str]:
    """Nodes whose room no plan may count on, although the scheduler might use it."""
    closed = {*state.conditions.outdated(), *state.conditions.unsettled()}
    closed.update(doubt.removeprefix("node/") for doubt in state.unreadable)
    for token, arrival in state.commitments.arrivals.items():
        if token in state.occupancy.projected.table.row_of and token not in state.nodes:
            closed.update((token, *(node.name for node in state.fleet.nodes_of(arrival.provider_id))))
    return closed


def mask_without(layout: Layout, names: Iterable[str]) -> Mask:
    mask, row_of = layout.table.present.copy(), layout.table.row_of
    mask[[row_of[name] for name in names if name in row_of]] = False
    return mask


def expect_replacement(state: ClusterState, command: str, replacement: Replacement) -> None:
    """Put it in the projection, with its daemons."""
    node = planned_node(replacement, state.fleet.pools.get(replacement.pool), state.fleet.catalog)
    state.commitments.expect(command, replacement, node, daemons_for(node, state.workloads.daemons()))


class Stage:
    """Watch events do not reach it, so work on it can be sliced."""

    def __init__(self, state: ClusterState, settings: Settings) -> None:
        self.state, self.settings = state, settings
        self.layout = state.occupancy.projected.fork()
        self._open = mask_without(self.layout, closed_nodes(state))
        self._avoiding: Iterable[str] = ()
        self._allowed = self._open
        self._waiting: list[Pod] = []

    def open_rows(self, avoiding: Iterable[str] = ()) -> Mask:
        """Where pods may be planned to land."""
        if not isinstance(avoiding, frozenset) or avoiding is not self._avoiding:  # a search passes the same many times
            self._avoiding, self._allowed = avoiding, mask_without(self.layout, avoiding)[: len(self._open)]
        mask = np.zeros_like(self.layout.table.present)
        mask[: len(self._open)] = self._open & self._allowed
        return mask

    def lasting_rows(self) -> Mask:
        """Where pods may be planned to land once the machines on their way have come."""
        return (self.open_rows() | mask_without(self.layout, self.state.nodes)) & ~self.layout.leaving

    def reopen(self, names: Iterable[str]) -> None:
        row_of = self.layout.table.row_of
        self._open[[row_of[name] for name in names if name in row_of]] = True

    def is_there(self, name: str) -> bool:
        """Whether the node is on the stage, and not leaving."""
        row = self.layout.table.row_of.get(name)
        return row is not None and not self.layout.leaving[row]

    def is_untouched(self, name: str) -> bool:
        """Whether the node is there, and no pod is planned to land on it."""
        return self.is_there(name) and all(pod.node == name for pod in self.layout.pods[self.layout.table.row_of[name]])

    def make_room_for_others(self, besides: Iterable[str] = ()) -> Work[None]:
        """Seat the Pending pods, but for those named, and the pods of nodes that someone else is draining."""
        state, layout = self.state, self.layout
        owners = {pod.owner for pod in state.occupancy.pending.values()}
        successors = Counter(o for o in owners for claim in state.occupancy.claims_of(o) if claim.displaced)
        skipped, others = set(besides), []
        for pod in list(state.occupancy.pending.values()):
            yield 3
            if successors[pod.owner] > 0:
                successors[pod.owner] -= 1
            elif pod.nominated in layout.table.row_of:
                layout.add(pod, layout.table.row_of[pod.nominated])
            elif not pod.gated and pod.key not in skipped and pod.uid not in state.occupancy.claims:
                others.append(Move(pod, None))
        for name, node in list(state.conditions.unsettled().items()):
            row = layout.table.row_of.get(name)
            if row is not None and not layout.leaving[row] and drain_sign(node):
                layout.set_leaving(row, True)
                others += self.moves_from([name])
        self._waiting = yield from self._seat(others, mask_without(layout, state.commitments.arrivals))

    def _seat(self, moves: list[Move], rows: Mask) -> Work[list[Pod]]:
        hopeless: set[Shape] = set()
        left, chance = [], Random(0)
        for move in in_eviction_order(moves):
            yield 1
            if move.pod.shape in hopeless or (yield from rehearse(self.layout, [move], rows, chance)).homeless:
                hopeless.add(move.pod.shape)
                left += [move.pod] if move.source is None else []
        return left

    def moves_from(self, names: Iterable[str]) -> list[Move]:
        rows = [self.layout.table.row_of[name] for name in names]
        return in_eviction_order(
            Move(pod, row, surges(self.state, pod), drain_group(self.settings, pod)[0])
            for row in rows
            for pod in self.layout.pods[row]
            if pod.needs_a_place and not pod.wishes.handover
        )

    def prepare(self, nodes: Iterable[str], replacements: Sequence[Replacement]) -> list[int]:
        """Taint the nodes and add the replacements with their daemons. Returns the new rows."""
        layout, fleet, rows = self.layout, self.state.fleet, []
        for name in nodes:
            layout.set_leaving(layout.table.row_of[name], True)
        for replacement in replacements:
            node = planned_node(replacement, fleet.pools.get(replacement.pool), fleet.catalog)
            rows.append(layout.put_node(node))
            for daemon in daemons_for(node, self.state.workloads.daemons()):
                layout.add(daemon, rows[-1])
        return rows

    def try_out(
        self,
        nodes: Iterable[str],
        moves: Sequence[Move],
        replacements: Sequence[Replacement] = (),
        *,
        avoiding: Iterable[str] = (),
        seed: int = 0,
        shop: Market | None = None,
    ) -> Work[tuple[Rehearsal, dict[str, str]]]:
        """Rehearse, and undo. Returns the outcome and the placements. Without a `shop` the first failure ends it."""
        with self.layout.trial():
            yield 100 + 150 * len(replacements)
            new_rows = self.prepare(nodes, replacements)
            rows = self.open_rows(avoiding)
            rows[new_rows] = True
            if new_rows and self._waiting:  # pods that wait for room would take it first
                yield from self._seat([Move(pod, None) for pod in self._waiting], rows)
            outcome = yield from rehearse(self.layout, moves, rows, Random(seed), shop=shop, give_up=shop is None)
            return outcome, {move.pod.key: self.layout.table.node(row).name for move, row in outcome.placed}

    def any_way(
        self,
        nodes: Iterable[str],
        moves: Sequence[Move],
        replacements: Sequence[Replacement] = (),
        avoiding: Iterable[str] = (),
    ) -> Work[dict[str, str] | None]:
        """The placements of the first of a few rehearsals that works."""
        for seed in range(3):
            outcome, placements = yield from self.try_out(nodes, moves, replacements, avoiding=avoiding, seed=seed)
            if not outcome.homeless:
                return placements
        return None

    def assume(
        self, nodes: Iterable[str], replacements: Sequence[Replacement], placements: Mapping[str, str]
    ) -> Work[None]:
        """Take a proposal as done, so that the next one does not count on the same room."""
        layout = self.layout
        nodes = [name for name in nodes if name in layout.table.row_of]
        self.prepare(nodes, [r for r in replacements if r.name not in layout.table.row_of])
        for source in map(layout.table.row_of.__getitem__, nodes):
            for pod in layout.pods[source]:
                yield 20
                if (target := layout.table.row_of.get(placements.get(pod.key, ""))) is not None:
                    layout.remove(pod, source)
                    layout.add(pod, target)
