"""Rechecks a proposal against the present state, and turns it into a command with its claims."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from random import Random

from ebbtide.model.budget import Reason
from ebbtide.model.outcome import Blocker, Command
from ebbtide.model.pod import Pod
from ebbtide.model.proposal import Proposal, Rank
from ebbtide.policy.allowance import allowance, overdrawn_quotas
from ebbtide.policy.blockers import blockers, is_doomed, is_empty, pause_of
from ebbtide.policy.planner import Planner
from ebbtide.policy.repairs import repair_times
from ebbtide.policy.stage import closed_nodes, expect_replacement, mask_without
from ebbtide.policy.worth import price_blocker, purse_for, saving
from ebbtide.scheduling.fit import Fit
from ebbtide.scheduling.market import Market
from ebbtide.scheduling.rehearsal import Move, in_eviction_order
from ebbtide.scheduling.scores import likeliest
from ebbtide.scheduling.work import Work

_NO_ROOM = Blocker("NoRoom", "its pods no longer fit")


class Validator:
    def __init__(self, planner: Planner, chance: Random) -> None:
        self._planner, self._state, self._settings, self._chance = planner, planner.state, planner.settings, chance

    def obstacle(self, proposal: Proposal) -> Blocker | None:
        """What stands in its way, but for room. A lasting obstacle is named before a passing one."""
        found = None
        for found in self._obstacles(proposal):
            if not found.passing:
                break
        return found

    def _obstacles(self, proposal: Proposal) -> Iterator[Blocker]:
        state, settings, reason = self._state, self._settings, proposal.reason
        if paused := pause_of(state, None, reason):
            yield paused
        for name, pool in proposal.nodes.items():
            node = state.nodes.get(name)
            if node is None or state.fleet.pool_names(node) != (pool,) or not self._still_due(proposal, name):
                yield Blocker("Changed", f"{name} is no longer what was proposed")
                return
            yield from blockers(state, settings, node, reason)
        nodes = [state.nodes[name] for name in proposal.nodes]
        if nodes and proposal.rank is not Rank.URGENT and self._lost_its_pods(proposal):
            yield Blocker("Changed", "the pods that it would move have gone")
        if reason is Reason.UNDERUTILIZED and (dear := price_blocker(state, settings, nodes, proposal.replacements)):
            yield dear
        if not self._doomed(proposal):
            for quota in overdrawn_quotas(state, nodes, proposal.replacements):
                yield Blocker("ProviderQuota", quota.detail)
        for name, count in Counter(proposal.nodes.values()).items():
            allowed = allowance(state, settings, state.fleet.pools[name], reason, proposal.nodes)
            if allowed.remaining < count:
                yield replace(allowed.blocker(state.fleet.pools[name], reason), passing=True)

    def _still_due(self, proposal: Proposal, name: str) -> bool:
        state = self._state
        if proposal.rank in (Rank.EMPTY, Rank.DRIFTED_AND_EMPTY) and not is_empty(state.occupancy.pods_on(name)):
            return False
        if proposal.method == "drift":
            return name in state.conditions.drifted()
        if proposal.method == "expiration":
            return state.conditions.expiries().get(name, math.inf) <= state.now()
        return proposal.reason is not Reason.UNHEALTHY or repair_times(state).get(name, math.inf) <= state.now()

    def _lost_its_pods(self, proposal: Proposal) -> bool:
        """Its replacements would then stand empty, and another budget applies."""
        pods = self._state.occupancy.pods
        moved = (pod for key in proposal.placements if (pod := pods.get(key)))
        return bool(proposal.placements) and is_empty(moved) and self._all_empty(proposal)

    def _all_empty(self, proposal: Proposal) -> bool:
        return all(is_empty(self._state.occupancy.pods_on(name)) for name in proposal.nodes)

    def _doomed(self, proposal: Proposal) -> bool:
        nodes = filter(None, map(self._state.nodes.get, proposal.nodes))
        return any(is_doomed(self._state, node, proposal.reason) for node in nodes)

    def admit(self, proposal: Proposal) -> Work[Command | Blocker]:
        """Rehearses in slices. Its last step, which claims the nodes, the budget and the room, does not yield."""
        market = yield from self._planner.market()
        placements: Mapping[str, str] | None = {}
        if proposal.pending or not self._all_empty(proposal):
            placements = yield from self._rehearse(proposal)
        yield 1000
        if obstacle := self.obstacle(proposal) or self._unaffordable(proposal, market):
            return obstacle
        if placements is None and not self._doomed(proposal):
            return _NO_ROOM
        return self._commit(proposal, placements or {})

    def _rehearse(self, proposal: Proposal) -> Work[Mapping[str, str] | None]:
        state = self._state
        # A node that is launched for waiting pods is of use whichever of them gets it.
        rivals = [key for key, pod in state.occupancy.pending.items() if pod.unschedulable] if proposal.pending else []
        stage = yield from self._planner.stage(besides=(*proposal.pending, *rivals))
        if not all(map(stage.is_there, proposal.nodes)):
            return None
        waiting = filter(None, map(state.occupancy.pending.get, proposal.pending))
        moves = stage.moves_from(proposal.nodes) + in_eviction_order(Move(pod, None) for pod in waiting)
        planned_on = set(proposal.placements.values())
        avoiding = state.surplus - planned_on if proposal.rank is Rank.MULTI_NODE else ()
        return (yield from stage.any_way(proposal.nodes, moves, proposal.replacements, avoiding)) if moves else None

    def _unaffordable(self, proposal: Proposal, market: Market) -> Blocker | None:
        if not proposal.replacements:
            return None
        nodes = [self._state.nodes[name] for name in proposal.nodes]
        purse, rows = purse_for(self._state, self._settings, market, nodes, proposal.reason), list[int]()
        for replacement in proposal.replacements:
            same = (
                purse.affordable(rows) & market.of_pool(replacement.pool) & market.from_stock(replacement.offering.key)
            )
            row = next((r for r in same.nonzero()[0].tolist() if market.machines[r].labels == replacement.labels), None)
            if row is None:
                return Blocker("CannotLaunch", f"{replacement.offering.instance_type} can no longer be launched")
            rows.append(row)
        return None

    def _commit(self, proposal: Proposal, placements: Mapping[str, str]) -> Command | Blocker:
        state, commitments = self._state, self._state.commitments
        identity = f"{self._chance.getrandbits(40):010x}"
        tokens = {r.name: f"ebb-{identity}-{index}" for index, r in enumerate(proposal.replacements, start=1)}
        replacements = tuple(replace(r, name=tokens[r.name]) for r in proposal.replacements)
        nodes = [state.nodes[name] for name in proposal.nodes]
        landed: dict[str, str] = {}
        saved = saving(state, nodes, replacements)
        command = Command(
            identity,
            proposal.method,
            proposal.reason,
            tuple(proposal.nodes),
            replacements,
            landed,
            saved,
            proposal.detail,
        )
        planned = {key: tokens.get(target, target) for key, target in placements.items()}
        with ExitStack() as undo:
            commitments.begin(command, dict(proposal.nodes), state.now())
            undo.callback(commitments.end, identity)
            for replacement in replacements:
                expect_replacement(state, identity, replacement)
            for pod in self._movers(proposal, order=planned):
                if target := self._claim(command, pod, planned.get(pod.key, "")):
                    landed[pod.key] = target
                elif not self._doomed(proposal):
                    return _NO_ROOM
            undo.pop_all()
        return command

    def _movers(self, proposal: Proposal, order: Iterable[str]) -> list[Pod]:
        """The pods that need a place now: those that were rehearsed, in that order, and then any newcomers."""
        occupancy, places = self._state.occupancy, {key: index for index, key in enumerate(order)}
        pods = [pod for name in proposal.nodes for pod in occupancy.pods_on(name) if pod.needs_a_place]
        pods += [pod for key in proposal.pending if (pod := occupancy.pending.get(key))]
        return sorted(pods, key=lambda pod: places.get(pod.key, len(places)))

    def _claim(self, command: Command, pod: Pod, planned: str) -> str | None:
        """Claim the rehearsed place or, if the cluster has moved on since, another."""
        state, layout = self._state, self._state.occupancy.projected
        state.commitments.claim(command.id, pod, None)
        fit, row = Fit(layout, pod), layout.table.row_of.get(planned)
        if row is None or fit.rejection(row):
            rows = fit.rows(mask_without(layout, closed_nodes(state) - {r.name for r in command.replacements}))
            if not len(rows):
                return None
            row = likeliest(layout, pod.shape, rows, self._chance)
        state.commitments.claim(command.id, pod, layout.table.node(row).name)
        return layout.table.node(row).name
