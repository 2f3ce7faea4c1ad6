"""On a fixed workload, actions stop, and they are few."""

import pytest

from ebbtide import Settings
from ebbtide_adapters.fake.simulation import simulate
from ebbtide_adapters.testing import NOW
from tests.quality.clusters import OFFERINGS, scaled_down

CATALOG = list(OFFERINGS.values())


@pytest.mark.parametrize(
    ("seed", "nodes", "budget"),
    [(0, 4, "100%"), (1, 6, "1"), (2, 9, "30%"), (3, 12, "100%"), (4, 18, "20%"), (5, 30, "10%"), (6, 40, "25%")],
)
def test_a_second_run_from_the_final_state_does_nothing(seed, nodes, budget):
    objects, pods = scaled_down(seed, nodes, budget=budget)
    first = simulate(objects, CATALOG, Settings(), start=NOW, duration=None)
    assert first.settled
    assert first.cost_after < first.cost_before
    assert first.unschedulable_pod_seconds == 0
    assert first.evictions <= 2 * len(pods)
    assert all(span.command.saving > 0 for span in first.commands)

    others = [item for item in objects if item["kind"] not in ("Node", "Pod")]
    second = simulate([*others, *first.final], CATALOG, Settings(), start=NOW + 86400, duration=None)
    assert second.events == []
