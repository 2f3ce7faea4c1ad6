"""Consolidates towards a blueprint: empties the surplus nodes, and replaces groups of nodes with cheaper ones."""

from collections.abc import Collection

from ebbtide.methods.blueprint import draw_blueprint
from ebbtide.methods.method import Round
from ebbtide.methods.regrouping import Regrouping
from ebbtide.methods.room import Room
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.proposal import Rank
from ebbtide.policy.blockers import is_empty
from ebbtide.policy.workshop import Workshop
from ebbtide.policy.worth import is_small
from ebbtide.scheduling.work import Work

_REASON = Reason.UNDERUTILIZED
_SOON = 120.0
"""A node that will be a candidate within this time is part of the blueprint already."""
_TRY_AGAIN_AFTER = 30.0
_SETTLING = 180.0
"""For this long, running commands are given time to finish before the nodes that were to stay are regrouped."""


class MultiNode:
    name = "multi-node"

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._stuck: set[str] = set()
        """Nodes that could not be emptied. The blueprint keeps them, until there is nothing else to do."""
        self._no_room: dict[str, float] = {}
        """When a node's pods last did not fit on the nodes that stay."""
        self._tried: set[str] = set()
        """What searches that ran out of time have looked at. The next one starts with the others."""

    async def search(self, round: Round) -> None:
        state, before = round.state, round.state.surplus
        surplus = set(before)
        try:
            await round.run(self._search(round, surplus))
            self._tried.clear()
        finally:
            running = any(departure.reason is _REASON for departure in state.commitments.departures.values())
            busy = round.offered or round.waiting or running
            state.set_surplus(frozenset(surplus - self._stuck if busy else ()))
            if not busy:
                self._stuck.clear()
                self._no_room.clear()
                round.wake(state.now() if before else None)  # the last word is that of a search that remembers nothing

    def _search(self, round: Round, surplus: set[str]) -> Work[None]:
        if not (room := round.room(_REASON)):
            return
        ready, soon = yield from self._candidates(round, room)
        if not ready:
            return
        workshop = yield from round.workshop()
        drawn = sorted(name for name in (*ready, *soon) if name not in self._stuck and workshop.stage.is_there(name))
        blueprint = yield from draw_blueprint(workshop, drawn, round.state.surplus)
        surplus.difference_update(ready, soon)
        surplus.update(blueprint.surplus)
        regrouping = Regrouping(round, workshop, room, blueprint.waste, self._stuck)
        if is_small(round.state):  # sums say too little here, so batches are tried out directly
            if not (yield from regrouping.head_for_the_best(ready.values(), blueprint.surplus, surplus)):
                return
        else:
            doomed = sorted((ready[n] for n in blueprint.surplus if n in ready), key=lambda n: n.name in self._tried)
            yield from regrouping.launch_first(doomed, blueprint.lacking)
            avoiding = frozenset(surplus)
            left = yield from self._delete(round, workshop, room, doomed, avoiding)
            yield from regrouping.replace(left, avoiding)
        if not (round.offered or round.waiting or self._is_settling(round)):
            surplus.clear()
            # Near the bound, what is left to gain would take moving most pods again.
            if is_small(round.state) or blueprint.potential > round.settings.min_saving:
                yield from regrouping.explore(ready.values(), ())

    def _candidates(self, round: Round, room: Room) -> Work[tuple[dict[str, Node], list[str]]]:
        state, ready, soon = round.state, {}, []
        for node in room.members():
            obstacle = yield from round.obstacle(node, _REASON)
            if is_empty(state.occupancy.pods_on(node.name)):
                continue
            if obstacle is None:
                ready[node.name] = node
            elif obstacle.code == "Changed" or (obstacle.until is not None and obstacle.until < state.now() + _SOON):
                soon.append(node.name)
        return ready, soon

    def _delete(
        self, round: Round, workshop: Workshop, room: Room, nodes: list[Node], avoiding: Collection[str]
    ) -> Work[list[Node]]:
        """Propose each node whose pods fit on the nodes that stay. Returns those whose pods do not."""
        left, now = [], round.state.now()
        self._no_room = {name: at for name, at in self._no_room.items() if at > now - _TRY_AGAIN_AFTER}
        for node in nodes:
            yield 5
            if node.name in self._no_room:
                left.append(node)
            elif room.has_place_for(node) and workshop.stage.is_untouched(node.name):
                round.last_batch = 1
                self._tried.add(node.name)
                solution = yield from workshop.consolidate([node], avoiding=avoiding, launch=False)
                if solution.works:
                    yield from round.settle(workshop, round.offer(_REASON, Rank.MULTI_NODE, [node], solution), room)
                else:
                    left.append(node)
                    self._no_room[node.name] = now
        return left

    def _is_settling(self, round: Round) -> bool:
        departures = round.state.commitments.departures.values()
        until = max((d.since + _SETTLING for d in departures if d.reason is _REASON), default=0.0)
        round.wake(until if until > round.state.now() else None)
        return until > round.state.now()
