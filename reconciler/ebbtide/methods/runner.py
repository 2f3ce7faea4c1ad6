"""The task that runs one method: search under a deadline, then sleep until there is a reason to search again."""

import logging
from typing import NoReturn

import anyio

from ebbtide.events import SearchTimedOut
from ebbtide.methods.method import Method, Outbox, Round
from ebbtide.model.outcome import Search
from ebbtide.policy.planner import Planner
from ebbtide.ports import Clock
from ebbtide.state.topics import Topic
from ebbtide.tally import Tally

log = logging.getLogger("ebbtide.methods")

_COALESCING = 0.5
_LONGEST_REST = 300.0
# A search rests this many times as long as it ran, which caps its share of a core in a cluster that is never still.
_REST_AFTER_SUCCESS, _REST_AFTER_NOTHING = 3, 20


class Runner:
    def __init__(self, method: Method, planner: Planner, outbox: Outbox, clock: Clock, tally: Tally) -> None:
        self.method = method
        self._planner, self._outbox, self._clock, self._tally = planner, outbox, clock, tally

    async def search_once(self) -> tuple[Round, Search]:
        name = self.method.name
        round = Round(name, self._planner, self._outbox, self._clock)
        await round.run(self._planner.catch_up())  # or the first question about a node would do it in one step
        began = anyio.current_time()
        with anyio.move_on_after(self.method.timeout) as scope:
            await self.method.search(round)
        self._tally.searches[name] += 1
        if scope.cancelled_caught:
            round.wake(self._clock.now())
            self._tally.timeouts[name] += 1
            self._tally.publish(SearchTimedOut(name, len(round.offered), round.last_batch))
            if round.offered:
                log.info("the %s search timed out; using its %d valid proposals", name, len(round.offered))
            else:
                log.warning(
                    "the %s search timed out with no proposal; its last batch had %d nodes", name, round.last_batch
                )
        return round, Search(anyio.current_time() - began, scope.cancelled_caught)

    async def run(self) -> NoReturn:
        topics = self._planner.state.topics
        while True:
            seen = topics.versions[Topic.PLANS]
            round, search = await self.search_once()
            self._tally.succeeded(self.method.name)
            factor = _REST_AFTER_SUCCESS if round.offered or search.timed_out else _REST_AFTER_NOTHING
            await anyio.sleep(min(search.seconds * factor, _LONGEST_REST))
            await topics.changed(Topic.PLANS, seen, round.wake_at - self._clock.now())
            await anyio.sleep(_COALESCING)
