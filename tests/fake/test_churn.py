import random
from contextlib import suppress

import pytest

from ebbtide.model.kinds import DEPLOYMENT, PDB, STATEFUL_SET
from ebbtide.model.offering import LaunchRequest
from ebbtide.ports import EvictionRefused, NotFound
from ebbtide_adapters.testing import daemonset, deployment, node, offering, pdb, spread, statefulset
from tests.support.memory import evict, homes, is_ready, pods_of


@pytest.mark.ebbtide
@pytest.mark.parametrize("seed", range(3))
async def test_after_random_changes_every_controller_converges(world, seed):
    chance, replicas, kinds = random.Random(seed), {"web": 2, "db": 2}, {"web": DEPLOYMENT, "db": STATEFUL_SET}
    world.add(node("a"), node("b"), daemonset("logs", ["a", "b"]), pdb("web"), pdb("db"))
    world.add(deployment("web", ["a", "b"], spread("web")), statefulset("db", ["a", "b"]))
    for step in range(300):
        roll, app = chance.random(), chance.choice(["web", "db"])
        if roll < 0.2:
            replicas[app] = chance.randrange(6)
            await world.cluster.patch(kinds[app], app, {"spec": {"replicas": replicas[app]}})
        elif roll < 0.3 or not world.nodes:
            await world.provider.launch(LaunchRequest(f"t{step}", "default", offering()))
        elif roll < 0.4 and len(world.nodes) > 1:
            await world.provider.terminate(chance.choice(list(world.nodes.values()))["spec"]["providerID"])
        elif world.pods:
            with suppress(EvictionRefused, NotFound):
                await evict(world, chance.choice(list(world.pods.values()))["metadata"]["name"])
        await world.advance(chance.choice([0, 0, 1, 20]))
    await world.advance(300)
    assert all(map(is_ready, world.pods.values()))
    assert homes(world, "logs") == sorted(world.nodes)
    for app, count in replicas.items():
        status = (await world.cluster.get(PDB, app))["status"]
        assert len(pods_of(world, app)) == status["currentHealthy"] == status["expectedPods"] == count
