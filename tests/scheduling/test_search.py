"""The indexed search finds what a scan of every node finds."""

from random import Random

import numpy as np
import pytest

from ebbtide.scheduling import fit as search
from ebbtide.scheduling import topology
from ebbtide.scheduling.fit import Fit
from tests.agreement.clusters import random_cluster
from tests.scheduling.parts import state_of


def each_fit(layout, pods):
    """Pending pods as they are, and running ones as if they were being moved."""
    for pod in pods:
        with layout.trial():
            if pod.node and not pod.terminal:
                layout.remove(pod, layout.table.row_of[pod.node])
            yield pod.key, Fit(layout, pod)


@pytest.mark.parametrize("seed", range(12))
def test_the_search_equals_a_scan_with_and_without_prefilter(seed, monkeypatch):
    chance, state = Random(seed), state_of(random_cluster(seed, nodes=14, residents=40).objects)
    layout, pods = state.occupancy.actual, state.occupancy.pods.values()
    rows = sorted(layout.table.row_of.values())
    for row in chance.sample(rows, 2):
        layout.set_leaving(row, True)
    among = np.array([chance.random() < 0.7 for _ in layout.table.present])
    scans = {key: [row for row in rows if not fit.rejection(row)] for key, fit in each_fit(layout, pods)}
    assert 0.1 < sum(map(len, scans.values())) / (len(scans) * len(rows)) < 0.9

    def check():
        for key, fit in each_fit(layout, pods):
            assert fit.rows().tolist() == scans[key], key
            assert fit.rows(among).tolist() == [row for row in scans[key] if among[row]], key

    check()
    for module in (search, topology):
        monkeypatch.setattr(module, "named_rows", lambda *_: None)
    check()
