"""The task tree."""

import secrets
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from random import Random
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup, TaskStatus
from anyio.streams.memory import MemoryObjectReceiveStream

from ebbtide import operations
from ebbtide.admission.vetoes import Veto
from ebbtide.decider import Decider, enabled_methods
from ebbtide.events import Event
from ebbtide.execution.calls import Api, Cloud, Retrier
from ebbtide.execution.drift_guard import guard_drift
from ebbtide.execution.executor import Executor
from ebbtide.execution.gate import Gate
from ebbtide.execution.inventory import Inventory
from ebbtide.execution.steering import Steering
from ebbtide.execution.tools import Tools
from ebbtide.feed import Feed
from ebbtide.leadership import Election
from ebbtide.methods.custom import CustomMethod
from ebbtide.model import kinds
from ebbtide.model.control import CONTROL_NAME
from ebbtide.model.errors import InputError
from ebbtide.model.kinds import Manifest, kind_of
from ebbtide.model.outcome import Statistics
from ebbtide.outlook import Outlook
from ebbtide.policy.blockers import DRIFT, INSTANCES, OFFERINGS
from ebbtide.policy.planner import Planner
from ebbtide.ports import Clock, CloudProvider, Cluster, InterruptionSource
from ebbtide.settings import Settings
from ebbtide.state.cluster import ClusterState
from ebbtide.state.topics import Topic
from ebbtide.tally import Tally

_PROVIDER_PATIENCE = 30.0
_WATCH_PATIENCE = 10.0


class Reconciler:
    """Removes empty nodes, replaces drifted ones and consolidates underused ones, for as long as `run` runs.

    `pools` are NodePool manifests; with None they are watched in the cluster.
    """

    def __init__(
        self,
        cluster: Cluster,
        provider: CloudProvider,
        *,
        pools: Iterable[Manifest] | None = None,
        settings: Settings | None = None,
        clock: Clock | None = None,
        vetoes: Sequence[Veto] = (),
        methods: Sequence[CustomMethod] = (),
    ) -> None:
        self._cluster, self._provider, self._vetoes, self._methods = cluster, provider, tuple(vetoes), tuple(methods)
        self._settings, self._clock = settings or Settings(), clock or Clock()
        self._pools = None if pools is None else list(pools)
        self._tally = Tally()
        self._decider: Decider | None = None
        self._ready = self._running = False
        enabled_methods(self._settings, self._methods)  # so that a wrong name is refused here
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._state = ClusterState(self._clock.now)
        for manifest in self._pools or ():
            kind = kind_of(manifest) if isinstance(manifest, dict) else None
            if kind is None or kind not in kinds.POOL_KINDS:
                raise InputError("must be a list of NodePool manifests, with kind and apiVersion", field="pools")
            self._state.apply(kind, manifest)
        for error in self._state.problems.values():
            raise error
        self._planner = Planner(self._state, self._settings)
        self._outlook = Outlook(self._planner, self._clock, self._tally)

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> NoReturn:
        """Until cancelled, which leaves commands for the next run to resume. Started means that all is listed once."""
        if self._running:
            raise RuntimeError("this Reconciler is already running")
        self._running = True
        try:
            async with anyio.create_task_group() as tasks:
                await self._observe(tasks)
                self._ready = True
                task_status.started()
                await self._serve()
        finally:
            self._ready = self._running = False
            self._start_afresh()
        raise AssertionError

    def _keep(self, tasks: TaskGroup, work: Mapping[str, Callable[[], Awaitable[object]]]) -> None:
        for name, task in work.items():
            tasks.start_soon(self._tally.supervise, name, task, name=f"ebbtide {name}")

    async def _observe(self, tasks: TaskGroup) -> None:
        watched = [kind for kind in kinds.STATE_KINDS if self._pools is None or kind not in kinds.POOL_KINDS]
        feeds = {kind: Feed(self._state, kind) for kind in (*watched, kinds.CONFIG_MAP)}
        for kind, feed in feeds.items():
            watch = partial(self._cluster.watch, kind, feed)
            if kind == kinds.CONFIG_MAP:
                watch = partial(watch, namespace=self._settings.namespace, fields={"metadata.name": CONTROL_NAME})
            self._keep(tasks, {f"watch of {feed.source}": partial(feed.follow, watch)})
        await self._state.topics.until(lambda: all(feed.listed for feed in feeds.values()), Topic.FLEET)

    async def _serve(self) -> NoReturn:
        settings = self._settings
        # Command IDs must differ between processes, and a run in virtual time must replay.
        chance = Random(f"{self._clock.now()!r} {settings.identity}")

        async def act(may_write: Callable[[], bool]) -> NoReturn:
            await self._tally.supervise("leader", partial(self._act, chance, may_write))

        if settings.leader_elect and not settings.dry_run:
            # Without the suffix, two workers of one name would each take the other's Lease for its own.
            identity = f"{settings.identity or socket.gethostname()}_{secrets.token_hex(4)}"
            election = Election(self._cluster, self._clock, settings.namespace, identity)
            await election.lead(partial(act, election.leads))
        await act(lambda: not settings.dry_run)

    async def _act(self, chance: Random, may_write: Callable[[], bool]) -> None:
        state, settings, clock, tally = self._state, self._settings, self._clock, self._tally
        api = Api(self._cluster, Retrier(chance), may_write)
        cloud = Cloud(self._provider, api.retrier, settings.provider_timeout, may_write)
        inventory, gate = Inventory(state, cloud), Gate(state, settings, api, clock, tally, chance)
        tools = Tools(state, settings, clock, tally, self._planner, api, cloud, inventory, gate)
        try:
            async with anyio.create_task_group() as tasks:
                executor = Executor(tools, tasks)
                start = (lambda _: None) if settings.dry_run else executor.start
                decider = Decider(self._planner, clock, tally, chance, start, self._vetoes, self._methods)
                self._decider = decider
                self._keep(tasks, inventory.tasks())
                listed = {INSTANCES, OFFERINGS, DRIFT}.isdisjoint
                await state.topics.until(lambda: listed(state.stale), Topic.FLEET, timeout=_PROVIDER_PATIENCE)
                if not settings.dry_run:
                    await executor.take_over()
                    self._keep(tasks, self._acting_tasks(tools, executor, decider))
                self._keep(tasks, {"outlook": partial(self._outlook.watch, decider)})
                tally.succeeded("leader")
        finally:
            self._decider = None
            state.set_surplus(frozenset())
            for command in list(state.commitments.running):
                state.commitments.end(command)

    def _acting_tasks(
        self, tools: Tools, executor: Executor, decider: Decider
    ) -> dict[str, Callable[[], Awaitable[object]]]:
        tasks: dict[str, Callable[[], Awaitable[object]]] = {
            "steering": Steering(tools).run,
            **{runner.method.name: runner.run for runner in decider.runners},
            "admission": decider.admission.run,
            "evictions": tools.gate.run,
            "recovery": executor.tidy_up,
            "drift guard": partial(guard_drift, tools),
        }
        if isinstance(self._provider, InterruptionSource):
            tasks["interruption notices"] = partial(tools.inventory.heed, self._provider)
        return tasks

    def subscribe(self, buffer: int = 1024) -> AbstractContextManager[MemoryObjectReceiveStream[Event]]:
        """Events from now on. While `buffer` of them are unread, further ones are dropped and counted."""
        return self._tally.subscribe(buffer)

    async def pause(self, pool: str | None = None) -> None:
        """Start nothing and evict nothing, in one pool or in all. The pause is stored in the cluster."""
        await self._set_paused(True, pool)

    async def resume(self, pool: str | None = None) -> None:
        """Undo a `pause` of the same scope. For a pool, this also lifts a pause of its drift."""
        await self._set_paused(False, pool)

    async def _set_paused(self, paused: bool, pool: str | None) -> None:
        await operations.set_paused(self._cluster, self._settings.namespace, paused, pool)
        state = self._state
        if self._ready:

            def took_effect() -> bool:
                return (state.control.paused if pool is None else pool in state.control.paused_pools) == paused

            await state.topics.until(took_effect, Topic.FLEET, timeout=_WATCH_PATIENCE)

    def statistics(self) -> Statistics:
        """Call it on the Reconciler's event loop, not from a thread."""
        state, tally, decider = self._state, self._tally, self._decider
        running = () if self._settings.dry_run else state.commitments.running.values()
        return Statistics(
            ready=self._ready,
            leading=decider is not None,
            stale=tuple(f"{source}: {error}" for source, error in state.stale.items()),
            dead_tasks=tally.dead_tasks(),
            queue_depth=len(decider.admission.queue) if decider else 0,
            running=tuple(holdings.command for holdings in running),
            pools=self._outlook.pools(),
            held=dict(self._outlook.held),
            commands=dict(tally.commands),
            searches=dict(tally.searches),
            timeouts=dict(tally.timeouts),
            failures=dict(tally.failures),
            evictions=tally.evictions,
            saving=tally.saving,
            dropped_events=tally.dropped,
            would_remove=self._outlook.would_remove,
        )
