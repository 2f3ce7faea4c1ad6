"""Sets up searches: a stage for each, and the market that they share."""

from collections.abc import Iterable
from itertools import count

from ebbtide.policy.stage import Stage
from ebbtide.policy.workshop import Workshop
from ebbtide.scheduling.market import Market, open_market
from ebbtide.scheduling.work import Work
from ebbtide.settings import Settings
from ebbtide.state.cluster import ClusterState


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

    def workshop(self, besides: Iterable[str] = ()) -> Work[Workshop]:
        market = yield from self.market()
        return self.workshop_on((yield from self.stage(besides)), market)

    def workshop_on(self, stage: Stage, market: Market) -> Workshop:
        return Workshop(stage, market, self._numbers)
