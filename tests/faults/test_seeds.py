import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.simulation import simulate


@pytest.mark.parametrize("seed", range(100))
def test_no_rule_is_broken_under_random_faults(seed):
    assert simulate(seed).violations == [], f"replay it with: python -m tests.faults.simulation {seed}"


def test_a_seed_replays_exactly_in_another_process():
    seed = next(seed for seed in range(100) if {"kills", "evictions", "rolled-back"} <= set(+simulate(seed).totals))
    replay = subprocess.run(
        [sys.executable, "-m", "tests.faults.simulation", str(seed)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "12345"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert replay.stdout.splitlines()[:-1] == [f"{at:9.3f} {line}" for at, line in simulate(seed).history]
