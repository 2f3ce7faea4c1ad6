"""The promises of a cloud provider, one function each."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import SkipTest

import anyio
import anyio.lowlevel

from ebbtide.model.offering import LaunchRequest, Offering
from ebbtide.ports import InsufficientCapacity, ProviderError, ProviderUnavailable
from ebbtide_adapters.conformance._trial import Check, Trial, expect, needs

_MOST_MACHINES = 12
"""A check that would need more machines than this to reach a limit is skipped."""


async def offerings_are_well_formed(trial: Trial) -> None:
    offerings = await trial.provider.offerings()
    repeated = [key for key, count in Counter(offering.key for offering in offerings).items() if count > 1]
    expect(not repeated, f"offerings must differ in type, zone, capacity type or group: {repeated}")
    available: dict[str, int | None] = {}
    for offering in offerings:
        for resource in ("cpu", "memory", "pods"):
            amount = offering.allocatable.get(resource)
            expect(isinstance(amount, int) and amount > 0, f"{offering.key} must have a whole, positive {resource}")
        expect(offering.price is None or 0 <= offering.price < math.inf, f"{offering.key} must have a finite price")
        expect((offering.available or 0) >= 0, f"{offering.key} must not have a negative `available`")
        shared = available.setdefault(offering.group, offering.available)
        expect(not offering.group or shared == offering.available, f"group {offering.group} must have one `available`")


async def instances_are_well_formed(trial: Trial) -> None:
    await trial.listed(await trial.launched())
    instances = await trial.provider.instances()
    ids = [instance.provider_id for instance in instances if instance.provider_id]
    expect(len(ids) == len(set(ids)), "no machine may be listed twice")
    expect(set(ids) <= set(await trial.subject.machines()), "every listed machine must exist")
    expect(all(found.provider_id or found.token for found in instances), "an instance needs a provider ID or a token")
    spares: dict[str, int] = {}
    for quota in (quota for instance in instances for quota in instance.quotas):
        expect(spares.setdefault(quota.key, quota.spare) == quota.spare, f"quota {quota.key} must have one `spare`")
        expect(quota.detail, f"quota {quota.key} must explain itself")


async def reading_changes_nothing(trial: Trial) -> None:
    await trial.provider.offerings()
    await trial.provider.instances()
    await trial.provider.drifted()
    await trial.expect_added((), "reading must neither start nor stop a machine")


async def a_launch_is_listed_with_its_token_from_the_start(trial: Trial) -> None:
    request = trial.request()
    await trial.provider.launch(request)
    async with trial.subject.open() as restarted:
        tokens = [instance.token for instance in await restarted.instances()]
    expect(tokens.count(request.token) == 1, "a new process must find an accepted launch in instances, once")
    instance = await trial.listed(await trial.launched(request))
    expect(instance.token == request.token, "a launched machine must be listed with its token")
    expect(not instance.terminating, "a launched machine must not be terminating")


async def a_repeated_launch_makes_one_machine(trial: Trial) -> None:
    request = trial.request()
    for _ in range(3):
        await trial.provider.launch(request)
    provider_id = await trial.launched(request)
    expect(await trial.launched(request) == provider_id, "a token must keep its machine")
    await trial.expect_added([provider_id], "one token must make one machine")


async def a_new_process_resumes_a_launch(trial: Trial) -> None:
    request = trial.request()
    await trial.provider.launch(request)
    async with trial.subject.open() as restarted:
        provider_id = await trial.launched(request, restarted)
    async with trial.subject.open() as restarted:
        again = await trial.launched(request, restarted)
    expect(again == provider_id, "a token must keep its machine in a new process")
    await trial.expect_added([provider_id], "one token must make one machine across processes")


async def an_interrupted_launch_makes_one_machine(trial: Trial) -> None:
    request = trial.request()
    await _interrupt_ever_later(partial(trial.provider.launch, request))
    await trial.expect_added([await trial.launched(request)], "a cancelled and repeated launch must make one machine")


async def concurrent_launches_get_distinct_machines(trial: Trial) -> None:
    requests = [trial.request() for _ in range(3)]
    ids: list[str] = []

    async def launch(request: LaunchRequest) -> None:
        ids.append(await trial.launched(request))

    await _together(*(partial(launch, request) for request in requests))
    expect(len(set(ids)) == len(requests), f"each token must get a machine of its own: {ids}")
    expect(not trial.before & set(ids), "a launch must not claim a machine that was there before")
    await trial.expect_added(ids, "three tokens must make three machines")


async def terminate_removes_exactly_the_chosen_machine(trial: Trial) -> None:
    # The middle one, because a group that picks its own victim takes the oldest or the newest.
    oldest, chosen, newest = [await trial.launched() for _ in range(3)]
    await trial.terminated(chosen)
    expect(chosen not in await trial.subject.machines(), "terminate must return True only once the machine is gone")
    await trial.expect_added([oldest, newest], "only the chosen machine may go, and nothing may replace it")
    listed = {instance.provider_id for instance in await trial.provider.instances()}
    expect(chosen not in listed, "a machine that is gone must not be listed")


async def a_repeated_terminate_shrinks_once(trial: Trial) -> None:
    chosen, kept = await trial.launched(), await trial.launched()
    await _together(*[partial(trial.provider.terminate, chosen)] * 2)
    for instance in await trial.provider.instances():
        expect(instance.terminating or instance.provider_id != chosen, "a leaving machine must be marked terminating")
    async with trial.subject.open() as restarted:
        await trial.terminated(chosen, restarted)
    expect(await trial.provider.terminate(chosen), "terminate must stay True")
    await trial.expect_added([kept], "repeated calls must remove one machine")


async def an_interrupted_terminate_shrinks_once(trial: Trial) -> None:
    chosen, kept = await trial.launched(), await trial.launched()
    await _interrupt_ever_later(partial(trial.provider.terminate, chosen))
    await trial.terminated(chosen)
    await trial.expect_added([kept], "a cancelled and repeated terminate must remove one machine")


async def concurrent_terminations_remove_one_machine_each(trial: Trial) -> None:
    first, kept, last = [await trial.launched() for _ in range(3)]
    await _together(partial(trial.terminated, first), partial(trial.terminated, last))
    await trial.expect_added([kept], "two terminations must remove their two machines")


async def a_launch_beside_a_termination_gets_a_new_machine(trial: Trial) -> None:
    leaving = await trial.launched()
    request = trial.request()
    await trial.provider.terminate(leaving)
    arriving = await trial.launched(request)
    await trial.terminated(leaving)
    expect(arriving != leaving, "a launch must not claim a leaving machine, nor reuse its provider ID")
    await trial.expect_added([arriving], "a launch and a termination must not cancel out")


async def unknown_machines_and_tokens_are_left_alone(trial: Trial) -> None:
    provider_id = await trial.launched()
    for unknown in (provider_id + "0123", "elsewhere://no-such-machine"):
        expect(await trial.provider.terminate(unknown) is True, f"terminate must return True for {unknown}")
    await trial.provider.cancel("no-such-token")
    await trial.expect_added([provider_id], "unknown names must change nothing")


async def cancel_spares_a_launch_that_has_its_machine(trial: Trial) -> None:
    request = trial.request()
    provider_id = await trial.launched(request)
    await trial.provider.cancel(request.token)
    await trial.expect_added([provider_id], "cancel must not remove a machine")


async def a_rolled_back_launch_leaves_nothing(trial: Trial) -> None:
    kept = await trial.launched()
    request = trial.request()
    await trial.provider.launch(request)
    async with trial.subject.open() as restarted:

        async def roll_back() -> bool:
            await restarted.cancel(request.token)
            await restarted.cancel(request.token)
            left = [instance for instance in await restarted.instances() if instance.token == request.token]
            for instance in left:
                if instance.provider_id:
                    await restarted.terminate(instance.provider_id)
            return not left

        await trial.until(roll_back, "cancel and terminate must remove a launch from instances")
    await trial.expect_added([kept], "a rollback must undo its own launch and no other")


async def available_and_quotas_follow_launches_and_terminations(trial: Trial) -> None:
    witness = await trial.launched()
    offering = await _current(trial, trial.offering)
    spares = await _spares(trial, witness)
    provider_id = await trial.launched(trial.request(offering))
    await trial.listed(provider_id)
    if offering.available is not None:
        now = await _current(trial, offering)
        expect(now.available == offering.available - 1, "a launch must lower `available` by one")
    raised = await _spares(trial, witness)
    for key in spares.keys() & set(offering.refills):
        expect(raised.get(key) == spares[key] + 1, f"a launch must raise the quota {key}, which it `refills`, by one")
    await trial.terminated(provider_id)
    expect(await _spares(trial, witness) == spares, "a termination must take back what the launch gave the quotas")


async def a_full_group_refuses_a_launch(trial: Trial) -> None:
    limited = [found for found in await trial.provider.offerings() if found.available is not None]
    offering = min(limited, key=lambda found: found.available or 0, default=None)
    if offering is None or (offering.available or 0) > _MOST_MACHINES:
        raise SkipTest(f"no offering has at most {_MOST_MACHINES} available")
    ids = [await trial.launched(trial.request(offering)) for _ in range(offering.available or 0)]
    await _expect_refusal(trial, offering)
    await trial.expect_added(ids, "a refused launch must leave nothing behind")


async def a_sold_out_launch_leaves_nothing(trial: Trial) -> None:
    await needs(trial.subject.sell_out, "sell_out")(trial.offering)
    await _expect_refusal(trial, trial.offering)
    await trial.expect_added((), "a refused launch must leave nothing behind")


async def only_an_outdated_machine_is_drifted(trial: Trial) -> None:
    provider_id = await trial.launched()
    await trial.listed(provider_id)
    expect(provider_id not in await trial.provider.drifted(), "a new machine must not be drifted")
    await needs(trial.subject.outdate, "outdate")(provider_id)

    async def reason() -> str | None:
        return (await trial.provider.drifted()).get(provider_id)

    await trial.until(reason, "an outdated machine must be drifted, with a reason,")


async def an_outage_is_a_provider_error_and_never_a_partial_answer(trial: Trial) -> None:
    outage = needs(trial.subject.outage, "outage")
    provider_id, request = await trial.launched(), trial.request()
    async with outage():
        with suppress(ProviderUnavailable):
            await trial.provider.offerings()
        with suppress(ProviderUnavailable):
            await trial.provider.drifted()
        with suppress(ProviderUnavailable):
            listed = [instance.provider_id for instance in await trial.provider.instances()]
            expect(provider_id in listed, "instances must fail rather than answer in part")
        with suppress(ProviderUnavailable):
            await trial.provider.launch(request)
        with suppress(ProviderUnavailable):
            expect(not await trial.provider.terminate(provider_id), "an unreachable machine must not count as gone")
    await trial.terminated(provider_id)
    await trial.expect_added([await trial.launched(request)], "calls repeated after an outage must take effect once")


async def _expect_refusal(trial: Trial, offering: Offering) -> None:
    request = trial.request(offering)
    try:
        await trial.launched(request)
    except InsufficientCapacity as error:
        expect(len(str(error).splitlines()) == 1, "an error's message must be one line")
    except ProviderError as error:
        raise AssertionError(f"a lack of capacity must be InsufficientCapacity, not {error!r}") from error
    else:
        raise AssertionError("a launch without capacity must raise InsufficientCapacity")
    left = [instance for instance in await trial.provider.instances() if instance.token == request.token]
    expect(all(instance.terminating for instance in left), "a refused launch must not stay in instances")


async def _current(trial: Trial, offering: Offering) -> Offering:
    for found in await trial.provider.offerings():
        if found.key == offering.key:
            return found
    raise AssertionError(f"the offering {offering.key} must not vanish")


async def _spares(trial: Trial, provider_id: str) -> dict[str, int]:
    return {quota.key: quota.spare for quota in (await trial.listed(provider_id)).quotas}


async def _together(*calls: Callable[[], Coroutine[Any, Any, object]]) -> None:
    try:
        async with anyio.create_task_group() as tasks:
            for call in calls:
                tasks.start_soon(call)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _interrupt_ever_later(call: Callable[[], Awaitable[object]]) -> None:
    """Cancel the call after 1, 2, 4... turns of the event loop, until it gets to its end."""

    async def cancel_after(turns: int, scope: anyio.CancelScope) -> None:
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        scope.cancel()

    for power in range(12):
        finished = False
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_after, 2**power, tasks.cancel_scope)
            with suppress(ProviderUnavailable):
                await call()
                finished = True
            tasks.cancel_scope.cancel()
        if finished:
            return


CHECKS: tuple[Check, ...] = tuple(
    map(
        Check,
        (
            offerings_are_well_formed,
            instances_are_well_formed,
            reading_changes_nothing,
            a_launch_is_listed_with_its_token_from_the_start,
            a_repeated_launch_makes_one_machine,
            a_new_process_resumes_a_launch,
            an_interrupted_launch_makes_one_machine,
            concurrent_launches_get_distinct_machines,
            terminate_removes_exactly_the_chosen_machine,
            a_repeated_terminate_shrinks_once,
            an_interrupted_terminate_shrinks_once,
            concurrent_terminations_remove_one_machine_each,
            a_launch_beside_a_termination_gets_a_new_machine,
            unknown_machines_and_tokens_are_left_alone,
            cancel_spares_a_launch_that_has_its_machine,
            a_rolled_back_launch_leaves_nothing,
            available_and_quotas_follow_launches_and_terminations,
            a_full_group_refuses_a_launch,
            a_sold_out_launch_leaves_nothing,
            only_an_outdated_machine_is_drifted,
            an_outage_is_a_provider_error_and_never_a_partial_answer,
        ),
    )
)
