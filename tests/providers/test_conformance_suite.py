"""The suite passes a sound provider, and catches each way of being unsound."""

import itertools
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from unittest import SkipTest

import anyio.lowlevel
import pytest

from ebbtide.model.offering import Instance, Quota
from ebbtide.ports import InsufficientCapacity, ProviderError, ProviderUnavailable
from ebbtide_adapters import testing
from ebbtide_adapters.conformance import CHECKS, Subject

pytestmark = pytest.mark.anyio


class Cloud:
    """One group, whose launches get their machine a step later."""

    def __init__(self):
        self.tokens, self.waiting, self.outdated = {}, [], set()
        self.limit, self.down = 5, False
        self._serial = itertools.count()

    async def step(self):
        while self.waiting:
            self.tokens[f"cloud://{next(self._serial)}"] = self.waiting.pop(0)

    async def machines(self):
        return list(self.tokens)

    async def sell_out(self, _offering):
        self.limit = 0

    async def outdate(self, provider_id):
        self.outdated.add(provider_id)

    @asynccontextmanager
    async def outage(self):
        self.down = True
        yield
        self.down = False


class Sound:
    def __init__(self, cloud):
        self.cloud, self.seen = cloud, set()

    async def call(self):
        await anyio.lowlevel.checkpoint()
        if self.cloud.down:
            raise ProviderUnavailable("down")

    def room(self):
        return self.cloud.limit - len(self.cloud.tokens) - len(self.cloud.waiting)

    def listing(self):
        quotas = (Quota("group", len(self.cloud.tokens), "the group is empty"),)
        running = [Instance(machine, token, quotas=quotas) for machine, token in self.cloud.tokens.items()]
        return running + [Instance("", token) for token in self.cloud.waiting]

    def find(self, token):
        return next((instance for instance in self.listing() if instance.token == token), None)

    async def offerings(self):
        await self.call()
        return [testing.offering(group="group", available=self.room(), refills=("group",))]

    async def instances(self):
        await self.call()
        return self.listing()

    async def launch(self, request):
        await self.call()
        if found := self.find(request.token):
            return found
        if self.room() <= 0:
            raise InsufficientCapacity("full")
        self.cloud.waiting.append(request.token)
        return Instance("", request.token)

    async def cancel(self, token):
        self.cloud.waiting = [other for other in self.cloud.waiting if other != token]

    async def terminate(self, provider_id):
        await self.call()
        self.cloud.tokens.pop(provider_id, None)
        return True

    async def drifted(self):
        return dict.fromkeys(self.cloud.outdated, "image")


class RemembersTokensInMemory(Sound):
    def find(self, token):
        known = token in self.seen
        self.seen.add(token)
        return super().find(token) if known else None


class RecordsTheTokenTooLate(Sound):
    async def launch(self, request):
        if not self.find(request.token):
            await super().launch(replace(request, token=f"unnamed-{len(self.listing())}"))
            for _ in range(5):
                await self.call()
            self.cloud.waiting[-1] = request.token
        return self.find(request.token)


class ClaimsTheNewestMachine(Sound):
    def find(self, token):
        found = super().find(token)
        return replace(found, provider_id=list(self.cloud.tokens)[-1]) if found and found.provider_id else found


class LetsTheGroupChoose(Sound):
    async def terminate(self, provider_id):
        return await super().terminate(list(self.cloud.tokens)[-1] if provider_id in self.cloud.tokens else "")


class ShrinksOnEveryCall(Sound):
    async def terminate(self, provider_id):
        victims = [provider_id] if provider_id in self.cloud.tokens else self.cloud.tokens
        return await super().terminate(min(victims, default=""))


class IgnoresCancel(Sound):
    async def cancel(self, token):
        pass

    async def instances(self):
        return [instance for instance in await super().instances() if instance.provider_id]


class CancelsRunningMachines(Sound):
    async def cancel(self, token):
        self.cloud.tokens = {machine: other for machine, other in self.cloud.tokens.items() if other != token}


class MiscountsRoom(Sound):
    async def offerings(self):
        return [replace(offering, available=4) for offering in await super().offerings()]


class RaisesTheWrongError(Sound):
    async def launch(self, request):
        try:
            return await super().launch(request)
        except InsufficientCapacity as error:
            raise ProviderError("full") from error


class HidesAnOutage(Sound):
    async def instances(self):
        return [] if self.cloud.down else self.listing()


class SeesNoDrift(Sound):
    async def drifted(self):
        return {}


def subject_of(provider_class):
    cloud = Cloud()
    hooks = {name: getattr(cloud, name) for name in ("machines", "step", "sell_out", "outdate", "outage")}
    return Subject(open=lambda: nullcontext(provider_class(cloud)), **hooks)


def check_named(name):
    return next(check for check in CHECKS if str(check) == name)


@pytest.mark.parametrize("check", CHECKS, ids=str)
async def test_a_sound_provider_passes(check):
    await check(subject_of(Sound))


@pytest.mark.parametrize(
    ("provider_class", "name"),
    [
        (RemembersTokensInMemory, "a_new_process_resumes_a_launch"),
        (RecordsTheTokenTooLate, "an_interrupted_launch_makes_one_machine"),
        (ClaimsTheNewestMachine, "concurrent_launches_get_distinct_machines"),
        (LetsTheGroupChoose, "terminate_removes_exactly_the_chosen_machine"),
        (ShrinksOnEveryCall, "unknown_machines_and_tokens_are_left_alone"),
        (ShrinksOnEveryCall, "a_repeated_terminate_shrinks_once"),
        (IgnoresCancel, "a_launch_is_listed_with_its_token_from_the_start"),
        (IgnoresCancel, "a_rolled_back_launch_leaves_nothing"),
        (CancelsRunningMachines, "cancel_spares_a_launch_that_has_its_machine"),
        (MiscountsRoom, "available_and_quotas_follow_launches_and_terminations"),
        (RaisesTheWrongError, "a_full_group_refuses_a_launch"),
        (RaisesTheWrongError, "a_sold_out_launch_leaves_nothing"),
        (HidesAnOutage, "an_outage_is_a_provider_error_and_never_a_partial_answer"),
        (SeesNoDrift, "only_an_outdated_machine_is_drifted"),
    ],
)
async def test_a_broken_promise_is_caught(provider_class, name):
    with pytest.raises(AssertionError, match=r"must|may"):
        await check_named(name)(subject_of(provider_class))


async def test_a_check_is_skipped_without_its_hook():
    with pytest.raises(SkipTest, match="has no outdate"):
        await check_named("only_an_outdated_machine_is_drifted")(replace(subject_of(Sound), outdate=None))
