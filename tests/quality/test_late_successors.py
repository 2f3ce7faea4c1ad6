"""A StatefulSet's successor comes only after its pod has stopped. Its room must still be there."""

import pytest

from ebbtide import Settings
from ebbtide_adapters.fake.simulation import simulate
from ebbtide_adapters.testing import NOW, deployment, flatten, node, pool, statefulset
from tests.quality.clusters import OFFERINGS, scaled_down
from tests.support.deciding import spare


def test_a_prompt_successor_does_not_take_the_only_room_of_a_late_one():
    objects = [
        [pool(), node("a", "xlarge"), spare("roomy", "medium"), spare("tight", "small")],
        [statefulset("db", ["a"], cpu=4, grace=300), deployment("web", ["a"], cpu=1)],
    ]
    run = simulate(flatten(objects), [], Settings(), start=NOW, duration=None)
    assert (run.evictions, run.launches, run.unschedulable_pod_seconds) == (2, 0, 0)
    assert [span.outcome for span in run.commands] == ["finished"]


@pytest.mark.parametrize("seed", range(8))
def test_no_successor_is_ever_unschedulable(seed):
    objects, _ = scaled_down(seed, nodes=5, stateful=0.6)
    run = simulate(objects, list(OFFERINGS.values()), Settings(), start=NOW, duration=None)
    assert run.evictions
    assert run.unschedulable_pod_seconds == 0
