"""Finds somewhere for the pods of some nodes to go, launching what is missing."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from ebbtide.model.budget import Reason
from ebbtide.model.node import Node
from ebbtide.model.offering import SPOT
from ebbtide.model.outcome import Blocker, Replacement
from ebbtide.model.pod import Pod
from ebbtide.model.pool import Policy
from ebbtide.policy.allowance import overdrawn_quotas
from ebbtide.policy.stage import Stage
from ebbtide.policy.worth import balance_blocker, disruption_cost, price_blocker, price_of, purse_for, saving
from ebbtide.scheduling.fit import Fit
from ebbtide.scheduling.market import Market, Purse, open_market
from ebbtide.scheduling.packing import Bin, Want, holds, pack
from ebbtide.scheduling.rehearsal import Move
from ebbtide.scheduling.work import Work
from ebbtide.settings import Settings
from ebbtide.state.cluster import ClusterState

_ATTEMPTS = 6
_BEST_EFFORT = (Reason.INTERRUPTED, Reason.PENDING)
"""Where room for some of the pods is better than none."""
_MOST_ALTERNATIVES = 60


@dataclass(slots=True)
class Solution:
    replacements: tuple[Replacement, ...] = ()
    placements: dict[str, str] = field(default_factory=dict)
    stuck: list[Pod] = field(default_factory=list)
    """Pods for which no node has room and none can be launched."""
    hopeless: bool = False
    """No machine would take them either, whatever other nodes were in the batch."""
    objection: Blocker | None = None

    @property
    def works(self) -> bool:
        return not self.stuck and self.objection is None


class Planner:
    """Lives as long as the state, and keeps the market until what it is made from changes."""

    def __init__(self, state: ClusterState, settings: Settings) -> None:
        self.state, self.settings = state, settings
        self._market: tuple[object, Market] | None = None
        self._numbers = count(1)

    def market(self) -> Work[Market]:
        fleet, workloads = self.state.fleet, self.state.workloads
        version = (fleet.catalog.version, workloads.daemons_version, list(fleet.pools.values()))
        if self._market is None or self._market[0] != version:
            self._market = version, (yield from open_market(version[2], fleet.catalog, workloads.daemons()))
        return self._market[1]

    def catch_up(self) -> Work[None]:
        while self.state.conditions.catch_up(20):
            yield 400

    def stage(self, besides: Iterable[str] = ()) -> Work[Stage]:
        yield from self.catch_up()
        stage = Stage(self.state, self.settings)
        yield from stage.make_room_for_others(besides)
        yield 1000
        return stage

    def workshop(self, besides: Iterable[str] = ()) -> Work["Workshop"]:
        market = yield from self.market()
        return self.workshop_on((yield from self.stage(besides)), market)

    def workshop_on(self, stage: Stage, market: Market) -> "Workshop":
        return Workshop(stage, market, self._numbers)


class Workshop:
    """One search's stage and market."""

    def __init__(self, stage: Stage, market: Market, numbers: "count[int]") -> None:
        self.stage, self.market, self._numbers = stage, market, numbers
        self._state, self._settings = stage.state, stage.settings
        self._promised: list[Replacement] = []
        self._taken: list[Node] = []
        self._balanced: dict[str, tuple[float, float]] | None = None

    def assume(
        self, nodes: Iterable[str], replacements: Sequence[Replacement], placements: Mapping[str, str]
    ) -> Work[None]:
        nodes = list(nodes)
        self._promised += replacements
        self._taken += filter(None, map(self._state.nodes.get, nodes))
        yield from self.stage.assume(nodes, replacements, placements)

    def purse(self, nodes: Sequence[Node], reason: Reason) -> Purse:
        return purse_for(self._state, self._settings, self.market, nodes, reason, self._promised)

    def consolidate(
        self, nodes: Sequence[Node], *, avoiding: Collection[str] = (), launch: bool = True
    ) -> Work[Solution]:
        """Like `relocate`, and it must pay."""
        solution = yield from self.relocate(nodes, Reason.UNDERUTILIZED, avoiding=avoiding, launch=launch)
        if solution.works:
            totals = yield from self._balanced_totals()
            solution.objection = balance_blocker(
                self._state, nodes, saving(self._state, nodes, solution.replacements), totals
            )
        return solution

    def _balanced_totals(self) -> Work[dict[str, tuple[float, float]]]:
        if self._balanced is None:
            totals = {}
            for pool in [pool for pool in self._state.fleet.pools.values() if pool.policy is Policy.BALANCED]:
                members, cost = list(self._state.fleet.members(pool.name)), 0.0
                for node in members:
                    yield 20
                    cost += disruption_cost(self._state.occupancy.pods_on(node.name))
                totals[pool.name] = price_of(self._state, members), cost
            self._balanced = totals
        return self._balanced

    def relocate(
        self,
        nodes: Sequence[Node],
        reason: Reason,
        *,
        moves: Sequence[Move] | None = None,
        avoiding: Collection[str] = (),
        launch: bool = True,
    ) -> Work[Solution]:
        """Pods that find no node are packed onto new machines, and the whole is rehearsed again until it works."""
        names = [node.name for node in nodes]
        fresh = moves is None
        moves = self.stage.moves_from(names) if moves is None else moves
        purse = self.purse(nodes, reason) if launch else None
        shop = self.market.table if purse and purse.affordable().any() else None
        owed = (yield from self._owed(nodes, purse)) if fresh and purse and reason is not Reason.UNDERUTILIZED else []
        bins, wants, solution = owed, [], Solution()
        for _ in range(_ATTEMPTS):
            replacements = tuple(self._replacement(row, f"trial-{index}") for index, (row, _) in enumerate(bins))
            if reason is Reason.UNDERUTILIZED and (
                dear := price_blocker(self._state, self._settings, nodes, replacements)
            ):
                return Solution(replacements, objection=dear)
            outcome, placements = yield from self.stage.try_out(
                names, moves, replacements, avoiding=avoiding, shop=shop
            )
            if outcome.close and not outcome.homeless:
                outcome, _ = yield from self.stage.try_out(
                    names, moves, replacements, avoiding=avoiding, shop=shop, seed=1
                )
            solution = Solution(replacements, placements, [move.pod for move, _ in outcome.homeless])
            if not solution.stuck or purse is None or shop is None:
                break
            wants += [Want(move.pod, suitable) for move, suitable in outcome.homeless if suitable is not None]
            packing = yield from pack(self.market, purse, wants, [row for row, _ in owed])
            if packing.unpacked and reason not in _BEST_EFFORT:
                return Solution(replacements, placements, [want.pod for want in packing.unpacked], hopeless=True)
            if len(packing.unpacked) >= len(outcome.homeless) and len(owed + packing.bins) == len(bins):
                break
            wants = [want for _, packed in packing.bins for want in packed]
            bins = owed + packing.bins
        else:
            bins = []
        if fresh and (
            quotas := overdrawn_quotas(self._state, [*nodes, *self._taken], [*solution.replacements, *self._promised])
        ):
            solution.objection = Blocker("ProviderQuota", quotas[0].detail)
        return self._finished(solution, bins, nodes, reason, purse)

    def _owed(self, nodes: Sequence[Node], purse: Purse) -> Work[list[Bin]]:
        """A node of a static pool, or of a group at its minimum, is replaced even if its pods would fit elsewhere."""
        bins: list[Bin] = []
        for index, node in enumerate(nodes):
            pool = self._state.fleet.pool_of(node)
            earlier = [*self._promised, *(self._replacement(row, "") for row, _ in bins)]
            short = {quota.key for quota in overdrawn_quotas(self._state, [*self._taken, *nodes[: index + 1]], earlier)}
            if pool is None or (pool.replicas is None and not short):
                continue
            yield 1000
            refills = self.market.column([short <= set(machine.offering.refills) for machine in self.market.machines])
            usable = purse.affordable(row for row, _ in bins) & self.market.of_pool(pool.name) & (refills > 0)
            pods = [move.pod for move in self.stage.moves_from([node.name])]
            wants = tuple(Want(pod, Fit(self.stage.layout, pod).by_labels(self.market.table)) for pod in pods)
            roomy = usable & holds(self.market, wants)
            if usable.any():
                bins.append(
                    Bin(int(np.where(roomy if roomy.any() else usable, self.market.price, np.inf).argmin()), ())
                )
        return bins

    def _replacement(self, row: int, name: str) -> Replacement:
        pool, offering, labels = self.market.machines[row]
        return Replacement(name, pool.name, offering, labels)

    def _finished(
        self, solution: Solution, bins: list[Bin], nodes: Sequence[Node], reason: Reason, purse: Purse | None
    ) -> Solution:
        """Give the replacements names of their own and their alternatives, and see that those are varied enough."""
        names = {trial.name: f"planned-{next(self._numbers)}" for trial in solution.replacements}
        finished = [replace(trial, name=names[trial.name]) for trial in solution.replacements]
        consolidating = reason is Reason.UNDERUTILIZED
        spare = saving(self._state, nodes, finished) / len(finished) if consolidating and finished else np.inf
        for index, (row, wants) in enumerate(bins if purse else ()):
            assert purse is not None
            pool, offering, _ = self.market.machines[row]
            options = holds(self.market, wants) & purse.affordable() & self.market.of_pool(pool.name)
            options &= self.market.price < self.market.price[row] + spare
            spot = offering.capacity_type == SPOT
            if spot:
                options &= self.market.of_capacity_type(SPOT)
            rows = sorted(options.nonzero()[0].tolist(), key=self.market.price.__getitem__)
            machines = [self.market.machines[other] for other in rows]
            others = {
                machine.offering.key: machine.offering for machine in machines if machine.offering is not offering
            }
            finished[index] = replace(finished[index], alternatives=tuple(others.values())[:_MOST_ALTERNATIVES])
            for requirement in pool.requirements:
                values = {machine.labels.get(requirement.key) for machine in machines} - {None}
                if len(values) < requirement.min_values:
                    detail = f"a launch could choose among {len(values)} values of {requirement.key}"
                    solution.objection = Blocker("MinValues", f"{detail}, and minValues is {requirement.min_values}")
            types = len({machine.offering.instance_type for machine in machines})
            from_spot = consolidating and spot and any(node.capacity_type == SPOT for node in nodes)
            if from_spot and types < self._settings.spot_diversity:
                detail = f"{types} cheaper spot types would do, and spot-to-spot needs {self._settings.spot_diversity}"
                solution.objection = Blocker("SpotDiversity", detail, "allow more types, or lower --spot-diversity")
        solution.replacements = tuple(finished)
        solution.placements = {pod: names.get(node, node) for pod, node in solution.placements.items()}
        return solution
