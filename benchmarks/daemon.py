"""`ebbtide run` against a real API server, with nothing that it may do."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import orjson

from benchmarks.harness import EBBTIDE, Bench, Row, Sample, isolated
from ebbtide.model.kinds import EVENT, NAMESPACE, NODE, POOL_KINDS, Manifest, kind_of
from ebbtide_adapters.testing import manifest, pool
from tests.support.plane import Plane
from tests.support.waiting import wait_until

_QUIET, _WATCHED = 5.0, 60.0
_LOADERS = 4


def measure(bench: Bench) -> Iterator[Row]:
    nodes, peak, share = isolated(_idle, bench.large_sample("dense", 500), min(bench.scale, 1))
    yield Row(f"`run` on {nodes:,} nodes, peak memory", f"{peak:.0f} MiB", "400 MiB", peak < 400)
    yield Row("The same, idle", f"{share:.2%} of a core", "1%", share < 0.01)


def _idle(sample: Sample, scale: float) -> tuple[int, float, float]:
    """A budget of zero keeps the cluster still. The watches, the provider's polls and the reports all go on."""
    objects = [item for item in sample.read()[0] if kind_of(item) not in POOL_KINDS]
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Plane(folder)) as plane:
        plane.start()
        _load(plane, objects)
        pools = Path(folder, "pools.json")
        pools.write_bytes(orjson.dumps(pool(budgets=[{"nodes": "0"}], nodeSelector={})))
        provider = ("--provider=fake", "--provider-option=kubelet=false", f"--catalog={sample.catalog.resolve()}")
        command = [*EBBTIDE, "run", *provider, f"--pools={pools}", f"--kubeconfig={plane.kubeconfig}"]
        process = plane.spawn(command, name="ebbtide")
        wait_until(lambda: process.poll() is not None or '"ready"' in plane.log("ebbtide"), timeout=120)
        _await_last_event(plane, _QUIET * scale)
        before = _cpu_seconds(process.pid)
        time.sleep(_WATCHED * scale)
        if process.poll() is not None:
            raise RuntimeError(f"ebbtide run ended:\n{plane.log('ebbtide')}")
        share = (_cpu_seconds(process.pid) - before) / (_WATCHED * scale)
        return len(plane.list(NODE)), _peak_mib(process.pid), share


def _await_last_event(plane: Plane, quiet: float) -> None:
    """At its start the daemon writes an Event for each node that is held, ten a second."""
    written = -1
    while written < (written := len(plane.list(EVENT))):
        time.sleep(quiet)


def _load(plane: Plane, objects: Sequence[Manifest]) -> None:
    """In parallel. No controller runs, so it does no harm that an owner may be created after what it owns."""
    namespaces = {item["metadata"].get("namespace", "default") for item in objects}
    plane.load(manifest(NAMESPACE, name) for name in namespaces)
    with ThreadPoolExecutor(_LOADERS) as threads:
        list(threads.map(plane.load, (objects[start::_LOADERS] for start in range(_LOADERS))))


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _peak_mib(pid: int) -> float:
    (kib,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024
