"""One check's dealings with the provider under test."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeVar
from unittest import SkipTest
from uuid import uuid4

import anyio

from ebbtide.model import keys
from ebbtide.model.offering import Instance, LaunchRequest, Offering
from ebbtide.ports import CloudProvider, ProviderUnavailable

T = TypeVar("T")

_ROOM_NEEDED = 3
_QUIET_STEPS = 5
"""How long a check waits for something that must not happen."""


async def _pause() -> None:
    await anyio.sleep(0.1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Subject:
    """A provider, and the test's own handles on the cloud behind it."""

    open: Callable[[], AbstractAsyncContextManager[CloudProvider]]
    """Opens a provider on the same cloud that shares no memory with earlier ones, as a new process would."""
    machines: Callable[[], Awaitable[Collection[str]]]
    """The provider IDs of the machines that exist, asked of the cloud and not of the provider."""
    step: Callable[[], Awaitable[object]] = _pause
    """Lets the cloud get on with its work: a sleep, or one turn of an emulator."""
    patience: int = 100
    """How many steps a launch or a termination may take."""
    sell_out: Callable[[Offering], Awaitable[object]] | None = None
    """Makes every further launch of the offering fail for lack of capacity."""
    outdate: Callable[[str], Awaitable[object]] | None = None
    """Makes the machine with this provider ID drift."""
    outage: Callable[[], AbstractAsyncContextManager[object]] | None = None
    """While entered, the cloud's API is down."""


def expect(condition: object, promise: str) -> None:
    """Like `assert`, but also under `python -O`."""
    if not condition:
        raise AssertionError(promise)


def needs(hook: T | None, name: str) -> T:
    if hook is None:
        raise SkipTest(f"the Subject has no {name}")
    return hook


@dataclass(frozen=True, slots=True)
class Trial:
    subject: Subject
    provider: CloudProvider
    before: frozenset[str]
    """The machines that existed when the check began."""
    offering: Offering
    """What the check launches."""

    def request(self, offering: Offering | None = None) -> LaunchRequest:
        """A request with a new token of the greatest length allowed."""
        offering = offering or self.offering
        labels = {**offering.node_labels(), keys.POOL: "conformance"}
        return LaunchRequest(f"conform-{uuid4().hex}", "conformance", offering, labels, taints=offering.taints)

    async def until(self, attempt: Callable[[], Awaitable[T | None]], promise: str) -> T:
        """Repeat as the core does, until the answer is true."""
        for _ in range(self.subject.patience):
            try:
                if answer := await attempt():
                    return answer
            except ProviderUnavailable:
                pass
            await self.subject.step()
        raise AssertionError(f"{promise} within {self.subject.patience} steps")

    async def launched(self, request: LaunchRequest | None = None, provider: CloudProvider | None = None) -> str:
        """Launch, and wait for the provider ID."""
        request = request or self.request()

        async def attempt() -> str:
            instance = await (provider or self.provider).launch(request)
            expect(instance.token == request.token, f"launch must return the request's token, not {instance.token!r}")
            return instance.provider_id

        return await self.until(attempt, "a launch must get a provider ID")

    async def terminated(self, provider_id: str, provider: CloudProvider | None = None) -> None:
        await self.until(lambda: (provider or self.provider).terminate(provider_id), "terminate must return True")

    async def listed(self, provider_id: str) -> Instance:
        async def attempt() -> Instance | None:
            return next((found for found in await self.provider.instances() if found.provider_id == provider_id), None)

        return await self.until(attempt, f"instances must list {provider_id}")

    async def expect_added(self, added: Collection[str], promise: str) -> None:
        """Once the cloud is quiet, it runs the machines that it began with, these, and no others."""
        wanted = self.before | set(added)
        for step in range(max(self.subject.patience, _QUIET_STEPS)):
            await self.subject.step()
            if step + 1 >= _QUIET_STEPS and set(await self.subject.machines()) == wanted:
                return
        found = set(await self.subject.machines())
        expect(found == wanted, f"{promise}: extra {sorted(found - wanted)}, missing {sorted(wanted - found)}")


@dataclass(frozen=True, slots=True)
class Check:
    """One promise. Await it with a Subject; `str` gives its name."""

    _body: Callable[[Trial], Awaitable[None]]

    def __str__(self) -> str:
        return self._body.__name__

    async def __call__(self, subject: Subject) -> None:
        verdict: AssertionError | SkipTest | None = None
        async with subject.open() as provider:
            try:
                before = frozenset(await subject.machines())
                await self._body(Trial(subject, provider, before, await _roomy_offering(provider)))
            except (AssertionError, SkipTest) as error:
                # Raised outside, or a task group in the provider would wrap it in an ExceptionGroup.
                verdict = error
        if verdict:
            raise verdict


async def _roomy_offering(provider: CloudProvider) -> Offering:
    for offering in await provider.offerings():
        if offering.available is None or offering.available >= _ROOM_NEEDED:
            return offering
    raise AssertionError(f"the suite needs an offering with room for {_ROOM_NEEDED} more machines")
