"""Vetoes and custom methods."""

import asyncio
from dataclasses import dataclass

import anyio
import pytest

from ebbtide import Disruption, InputError, Reason
from ebbtide_adapters.testing import deployment, node, pod, pool
from tests.support.manifests import outdated

pytestmark = pytest.mark.ebbtide


async def objects():
    return "a training run is on it"


async def raises():
    raise ConnectionError("the database is down")


async def is_cancelled():
    reply = asyncio.get_running_loop().create_future()
    reply.cancel()
    await reply


@pytest.mark.parametrize("answer", [objects, raises, anyio.sleep_forever, is_cancelled])
async def test_a_veto_that_does_not_consent_keeps_its_node_and_no_other(world, answer):
    async def veto(disruption):
        return await answer() if disruption.node == "kept" else None

    world.add(pool(), node("kept"), node("other"))
    reconciler = await world.start(vetoes=[veto])
    await world.advance(600)
    assert set(world.nodes) == {"kept"}
    assert not world.timeline.find("taint", node="kept")
    assert reconciler.statistics().commands["emptiness", "vetoed"]


async def test_a_veto_is_told_what_would_move_and_is_asked_again(world):
    asked = []

    async def veto(disruption):
        asked.append(disruption)
        return "not yet" if len(asked) == 1 else None

    world.add(outdated("old"), deployment("web", ["old"]))
    reconciler = await world.start(vetoes=[veto])
    await world.until(lambda: "old" not in world.nodes)
    assert asked == [Disruption("old", "default", "drift", Reason.DRIFTED, ("default/web-0",))] * 2
    assert reconciler.statistics().commands["drift", "vetoed"] == 1


@dataclass
class Recall:
    name: str = "recall"
    reason: Reason = Reason.DRIFTED

    async def choose(self, nodes):
        return [view.name for view in nodes if view.labels.get("batch") == "faulty"]


class Broken(Recall):
    async def choose(self, nodes):
        raise ConnectionError("the inventory is down")


class Silent(Recall):
    async def choose(self, nodes):
        await anyio.sleep_forever()


class Stray(Recall):
    async def choose(self, nodes):
        return ["foreign", "no-such-node"]


FAULTY = {"batch": "faulty"}


async def test_a_custom_method_has_its_nodes_replaced_under_the_usual_protections(world):
    world.add(pool(consolidate_after="Never"), node("bad", labels=FAULTY), node("pinned", labels=FAULTY))
    world.add(deployment("web", ["bad"], cpu=3), pod("bare", "pinned", cpu=3))
    await world.start(methods=[Recall()])
    await world.settle()
    (span,) = world.commands.values()
    assert (span.command.method, span.command.nodes, span.outcome) == ("recall", ("bad",), "finished")
    assert world.timeline.unschedulable_pod_seconds == 0


async def test_a_custom_method_obeys_the_budget_of_its_reason(world):
    budgets = [{"nodes": "0", "reasons": ["Drifted"]}]
    world.add(pool(consolidate_after="Never", budgets=budgets), node("bad", labels=FAULTY))
    await world.start(methods=[Recall()])
    await world.settle()
    assert not world.commands
    world.kill()
    await world.start(methods=[Recall(reason=Reason.EXPIRED)])
    await world.until(lambda: not world.nodes)


@pytest.mark.parametrize("method", [Broken, Silent, Stray])
async def test_a_custom_method_that_misbehaves_harms_nothing(world, method):
    world.add(pool(), node("idle"), node("foreign", pool=None))
    await world.start(methods=[method()])
    await world.settle()
    assert set(world.nodes) == {"foreign"}


@pytest.mark.parametrize(("method", "blamed"), [(Recall("drift"), "name"), (Recall(reason=Reason.EMPTY), "reason")])
async def test_a_custom_method_with_a_taken_name_or_another_reason_is_refused(embed, method, blamed):
    with pytest.raises(InputError, match=blamed):
        embed(methods=[method])
