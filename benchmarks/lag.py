"""How late a host's timer fires while an embedded Reconciler lists, searches and lists again."""

import gc
import logging
import time
from array import array
from collections.abc import Iterator, Sequence
from typing import NoReturn

import aiohttp
import anyio
import numpy as np
from kubernetes_asyncio.client import ApiClient, Configuration

from benchmarks.harness import Bench, LateClock, Row, Sample, isolated, milliseconds
from benchmarks.list_server import EXPIRE, serving
from ebbtide import Reconciler, Settings
from ebbtide.events import Planned
from ebbtide_adapters.fake import FakeProvider
from ebbtide_adapters.files import read_catalog
from ebbtide_adapters.kubernetes import KubernetesCluster

_TICK = 0.005
_POLL = 0.25
_PATIENCE = 600


class _Timer:
    """Sleeps a tick at a time, and files by how much it overslept under the current phase."""

    def __init__(self) -> None:
        self.phases: dict[str, array[float]] = {}
        self._lags = array("d")

    def begin(self, phase: str) -> None:
        self._lags = self.phases[phase] = array("d")

    async def run(self) -> NoReturn:
        while True:
            lags, due = self._lags, time.perf_counter() + _TICK
            await anyio.sleep(_TICK)
            lags.append(time.perf_counter() - due)


def measure(bench: Bench) -> Iterator[Row]:
    sample = bench.large_sample("dense", 5000)
    with serving(sample) as url:
        nodes, phases, (thawed, frozen) = isolated(anyio.run, _host, sample, url)
    for phase, lags in phases.items():
        usual, worst = float(np.percentile(lags, 99)), max(lags)
        yield Row(
            f"Lag of a host's timer {phase}, {nodes:,} nodes",
            f"99th percentile {milliseconds(usual)}, most {milliseconds(worst)}",
            "10 and 100 ms",
            usual <= 0.01 and worst <= 0.1,
        )
    pauses = f"{milliseconds(thawed)}; {milliseconds(frozen)} if the host has called `gc.freeze()`"
    yield Row("A full garbage collection in that host", pauses)


async def _host(sample: Sample, url: str) -> tuple[int, dict[str, Sequence[float]], tuple[float, float]]:
    """A dry run searches, admits and explains as a real one does, and needs no server that accepts writes."""
    logging.getLogger("ebbtide").setLevel(logging.ERROR)
    timer, clock = _Timer(), LateClock()
    async with ApiClient(Configuration(host=url)) as client, anyio.create_task_group() as tasks:
        tasks.cancel_scope.deadline = anyio.current_time() + _PATIENCE
        cluster = KubernetesCluster(client)
        provider = FakeProvider(cluster, read_catalog(str(sample.catalog)), clock, adopt_all=True, read_only=True)
        reconciler = Reconciler(cluster, provider, settings=Settings(dry_run=True), clock=clock)
        timer.begin("during the first list")
        tasks.start_soon(timer.run)
        tasks.start_soon(provider.run)
        with reconciler.subscribe(buffer=100_000) as events:
            await tasks.start(reconciler.run)
            timer.begin("during a search")
            plan = await anext(event.plan async for event in events if isinstance(event, Planned))
        if not plan.commands:
            raise RuntimeError("the search found nothing to do, so it measures nothing")
        await anyio.sleep(2 * _TICK)
        timer.begin("during a relist")
        await _relist(reconciler, url)
        pauses = _collection_pauses()
        tasks.cancel_scope.cancel()
        return len(plan.nodes), {phase: lags.tolist() for phase, lags in timer.phases.items()}, pauses
    raise TimeoutError(f"the Reconciler did not list, search and relist within {_PATIENCE} s")


async def _relist(reconciler: Reconciler, url: str) -> None:
    async with aiohttp.ClientSession() as session:
        await session.post(url + EXPIRE)
    await anyio.sleep(_POLL)
    while reconciler.statistics().stale:
        await anyio.sleep(_POLL)


def _collection_pauses() -> tuple[float, float]:
    def collect() -> float:
        began = time.process_time()
        gc.collect()
        return time.process_time() - began

    thawed = collect()
    gc.freeze()
    return thawed, collect()
