"""`ebbtide plan` as a whole process."""

import json
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import Bench, Finished, Row, Sample, isolated, run_process

_BUDGET = 0.1


class _Planned(NamedTuple):
    process: Finished
    nodes: int
    pods: int
    removed: int

    def __str__(self) -> str:
        return f"{self.process.time}, {self.process.peak_mib:,.0f} MiB"


def measure(bench: Bench) -> Iterator[Row]:
    sample = bench.large_sample("dense", 5000)
    small, large, parsing = _plan(bench.sample("dense", 500)), _plan(sample), isolated(_parse, sample)
    budget, ratio = math.ceil(large.nodes * _BUDGET), large.process.seconds / parsing
    yield Row(
        f"`plan --multi-node-timeout 5s`, {large.nodes:,} nodes and {large.pods:,} pods",
        str(large),
        "2,048 MiB",
        large.process.peak_mib <= 2048,
    )
    yield Row(f"Against `json.loads` of the file, {parsing:.1f} s", f"{ratio:.1f} times", "10 times", ratio <= 10)
    yield Row("Nodes that it removes", f"{large.removed}", f"{budget}, the 10% budget", large.removed >= budget)
    slower, larger = large.process.seconds / small.process.seconds, large.process.peak_mib / small.process.peak_mib
    yield Row(
        f"Against `plan` of {small.nodes:,} nodes, {small}",
        f"{slower:.1f} times the time, {larger:.1f} times the memory",
        "15 and 10 times",
        slower <= 15 and larger <= 10,
    )


def _plan(sample: Sample) -> _Planned:
    process = run_process(sample.command("plan", "--multi-node-timeout", "5s"))
    plan = json.loads(process.output)
    removed = sum(len(command["nodes"]) for command in plan["commands"])
    return _Planned(process, plan["read"]["Node"], plan["read"]["Pod"], removed)


def _parse(sample: Sample) -> float:
    text = sample.manifests.read_text()
    began = time.perf_counter()
    document = json.loads(text)
    seconds = time.perf_counter() - began
    del document  # freeing it is no part of parsing
    return seconds
