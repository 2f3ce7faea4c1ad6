"""`ebbtide simulate` of the evening cluster, until it settles."""

import json
from collections.abc import Iterator

from benchmarks.harness import Bench, Row, Sample, run_process


def measure_small(bench: Bench) -> Iterator[Row]:
    yield _simulate(bench.large_sample("evening", 100), 20)


def measure_large(bench: Bench) -> Iterator[Row]:
    yield _simulate(bench.large_sample("evening", 1000), 300)


def _simulate(sample: Sample, target: int) -> Row:
    process = run_process(sample.command("simulate"))
    result = json.loads(process.output)
    saved = 1 - result["cost"]["after"] / result["cost"]["before"]
    ending = f"{result['evictions']:,} evictions, {saved:.0%} saved" + ("" if result["settled"] else ", not settled")
    return Row(
        f"`simulate` to the end, {result['read']['Node']:,} nodes",
        f"{process.time}; {ending}",
        f"{target} s",
        result["settled"] and process.seconds <= target,
    )
