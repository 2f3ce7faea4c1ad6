"""Consolidates towards a blueprint: empties the surplus nodes, and replaces groups of nodes with cheaper ones."""

from collections.abc import Collection, Iterator
from itertools import combinations, islice
from random import Random

from ebbtide.methods.blueprint import Blueprint, draw_blueprint, _P
from ebbtide.methods.method import MOST_NODES, Room, Round
from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.proposal import Proposal, Rank
from ebbtide.policy.blockers import is_empty
from ebbtide.policy.workshop import Solution, Workshop
from ebbtide.scheduling.market import typical_price
from ebbtide.scheduling.work import Work

_REASON = Reason.UNDERUTILIZED
_SMALL_CLUSTER = 12
_FEW_ENOUGH_TO_TRY_ALL = 5
_SOON = 120.0
"""A node that will be a candidate within this time is part of the blueprint already."""
_SETTLING = 180.0
"""For this long, running commands are given time to finish before the last nodes are regrouped."""
_TRIES_WITH_MORE_TO_DO, _TRIES_AT_THE_END = int(_P("T1", 4)), int(_P("T2", 24))


class MultiNode:
    name = "multi-node"

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._stuck: set[str] = set()
        """Nodes whose pods have nowhere to go. The blueprint keeps them, until there is nothing else to do."""
        self._tried: set[str] = set()
        """What searches that ran out of time have looked at. The next one starts with the others."""

    async def search(self, round: Round) -> None:
        state, before = round.state, round.state.surplus
        surplus: set[str] = set()
        try:
            await round.run(self._search(round, surplus))
            self._tried.clear()
        finally:
            busy = (
                round.offered
                or round.waiting
                or any(d.reason is _REASON for d in state.commitments.departures.values())
            )
            state.set_surplus(frozenset(surplus) if busy else frozenset())
            if not busy and (before or self._stuck):
                self._stuck.clear()
                round.wake(state.now() if before else None)

    def _search(self, round: Round, surplus: set[str]) -> Work[None]:
        state = round.state
        surplus |= state.surplus
        if not (room := round.room(_REASON)):
            return
        ready, soon = yield from self._candidates(round, room)
        if not ready:
            return
        workshop = yield from round.workshop()
        ready = {name: node for name, node in ready.items() if workshop.stage.is_untouched(name)}
        drawn = sorted(name for name in (*ready, *soon) if name not in self._stuck and workshop.stage.is_there(name))
        blueprint = yield from draw_blueprint(workshop, drawn, state.surplus)
        surplus -= {*ready, *soon}
        surplus.update(blueprint.surplus)
        search = _Search(round, workshop, room, blueprint, self._stuck)
        if len(ready) > _SMALL_CLUSTER:
            doomed = sorted(
                (ready[name] for name in blueprint.surplus if name in ready), key=lambda n: n.name in self._tried
            )
            left = yield from search.delete(doomed, surplus, self._tried)
        else:
            left = list(ready.values())
        yield from search.regroup(left, surplus)
        if not round.offered and not round.waiting and not self._settling(round):
            surplus.clear()
            yield from search.regroup([node for node in ready.values() if node.name not in self._stuck], ())
        surplus -= self._stuck

    def _candidates(self, round: Round, room: Room) -> Work[tuple[dict[str, Node], list[str]]]:
        state, ready, soon = round.state, {}, []
        for node in [node for pool, left in room.total.items() if left > 0 for node in state.fleet.members(pool)]:
            obstacle = yield from round.obstacle(node, _REASON)
            if is_empty(state.occupancy.pods_on(node.name)):
                continue
            if obstacle is None:
                ready[node.name] = node
            elif obstacle.code == "Changed" or (obstacle.until is not None and obstacle.until < state.now() + _SOON):
                soon.append(node.name)
        return ready, soon

    def _settling(self, round: Round) -> bool:
        departures = round.state.commitments.departures.values()
        until = max((d.since + _SETTLING for d in departures if d.reason is _REASON), default=0.0)
        round.wake(until if until > round.state.now() else None)
        return until > round.state.now()


class _Search:
    def __init__(self, round: Round, workshop: Workshop, room: Room, blueprint: Blueprint, stuck: set[str]) -> None:
        self._round, self._workshop, self._room, self._waste, self._stuck = (
            round,
            workshop,
            room,
            blueprint.waste,
            stuck,
        )

    def delete(self, nodes: list[Node], avoiding: Collection[str], tried: set[str]) -> Work[list[Node]]:
        """Propose each node whose pods fit on the nodes that stay. Returns the others."""
        round, left = self._round, []
        for node in nodes:
            if self._room.total[round.pool_name(node)] > 0:
                round.last_batch = 1
                tried.add(node.name)
                solution = yield from self._workshop.consolidate([node], avoiding=avoiding, launch=False)
                if solution.works:
                    proposal = round.offer(_REASON, Rank.MULTI_NODE, [node], solution)
                    yield from round.settle(self._workshop, proposal, self._room)
                else:
                    left.append(node)
        return left

    def regroup(self, nodes: list[Node], avoiding: Collection[str]) -> Work[None]:
        """Propose the batch that gains most, then the best of the rest, until the budget is full or nothing gains."""
        nodes = sorted(nodes, key=lambda node: (-self._waste.get(node.name, 0.0), node.name))
        while nodes and self._room:
            stuck = len(self._stuck)
            best = yield from self._best_batch(nodes, avoiding)
            if best:
                yield from self._round.settle(self._workshop, best, self._room)
            elif len(self._stuck) == stuck:
                return
            nodes = [n for n in nodes if n.name not in self._stuck and self._workshop.stage.is_untouched(n.name)]

    def _best_batch(self, nodes: list[Node], avoiding: Collection[str]) -> Work[Proposal | None]:
        round, best, most = self._round, None, 1e-9
        if len(round.batch(nodes, self._room)) == len(nodes):  # these are the last, so any of them may as well stay
            avoiding = set(avoiding).difference(node.name for node in nodes)
        seen: set[frozenset[str]] = set()
        plenty = len(nodes) > 3 * MOST_NODES
        for batch in islice(self._batches(nodes), 20 * _TRIES_AT_THE_END):
            batch = [node for node in batch if node.name not in self._stuck]
            names = frozenset(node.name for node in batch)
            if not batch or names in seen:
                continue
            if len(nodes) > _FEW_ENOUGH_TO_TRY_ALL and len(seen) >= (
                _TRIES_WITH_MORE_TO_DO if plenty and best else _TRIES_AT_THE_END
            ):
                break
            seen.add(names)
            round.last_batch = len(batch)
            solution = yield from self._workshop.consolidate(batch, avoiding=avoiding)
            self._stuck.update(pod.node for pod in solution.stuck if pod.node and solution.hopeless)
            if solution.works and (gain := self._gain(batch, solution)) > most:
                if best:
                    round.retract(best)
                best, most = round.offer(_REASON, Rank.MULTI_NODE, batch, solution), gain
        return best

    def _gain(self, batch: list[Node], solution: Solution) -> float:
        fleet, move_cost = self._round.state.fleet, self._round.settings.move_cost
        saved = sum(fleet.price(node) or typical_price(node.allocatable) for node in batch)
        spent = sum(replacement.offering.price or 0.0 for replacement in solution.replacements)
        return saved - spent - move_cost * (len(solution.placements) + len(solution.replacements))

    def _batches(self, nodes: list[Node]) -> Iterator[list[Node]]:
        """The likeliest first: the most wasteful nodes overall and of each zone, then mixtures of them."""
        take, room = self._round.batch, self._room
        if len(nodes) <= _FEW_ENOUGH_TO_TRY_ALL:
            for size in range(1, len(nodes) + 1):
                yield from (take(batch, room) for batch in combinations(nodes, size))
            return
        zones = [[node for node in nodes if node.zone == zone] for zone in dict.fromkeys(node.zone for node in nodes)]
        most = len(take(nodes, room))
        for size in dict.fromkeys((most, max(1, most - 1), max(1, most // 2))):
            yield from (take(group, room, size) for group in (nodes, *zones[:4]))
        chance = Random(0)
        while True:
            group = chance.choice((nodes, *zones))[: 3 * most]
            yield take(
                sorted(group, key=lambda node: chance.random() * (1 + group.index(node))),
                room,
                chance.randint(1, max(most, 1)),
            )
