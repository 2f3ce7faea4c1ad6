"""Runs what the chart's pod would run: its arguments, its environment and its ServiceAccount's token."""

import io
import re

import pytest

from ebbtide.model.kinds import CONFIG_MAP, DEPLOYMENT, EVENT, LEASE, NODE, POD, POOL
from ebbtide_adapters.files import write_catalog
from ebbtide_adapters.testing import catalog, deployment, node, pool
from tests.support.chart import RELEASE, install
from tests.support.daemon import CLI, Daemon

pytestmark = pytest.mark.real

POD_FIELDS = {"metadata.name": "ebbtide-0", "spec.nodeName": "elsewhere"}


def start_replica(plane):
    pod = plane.get(DEPLOYMENT, RELEASE, RELEASE)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    environment = {
        variable["name"]: variable.get("value") or POD_FIELDS[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        for variable in container["env"]
    }
    mounted = plane.folder / "catalog.csv"
    mounted.write_text(plane.get(CONFIG_MAP, "ebbtide-catalog", RELEASE)["data"]["catalog.csv"])
    environment["EBBTIDE_CATALOG"] = str(mounted)
    environment["KUBECONFIG"] = str(plane.kubeconfig_for(plane.token_for(RELEASE, pod["serviceAccountName"])))
    arguments = [re.sub("^--listen=.*", "--listen=127.0.0.1:0", argument) for argument in container["args"]]
    replica = Daemon(plane, [*CLI, *arguments], env=environment)
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        replica.wait_until(lambda probe=probe: replica.get(container[probe]["httpGet"]["path"]).is_success)
    return replica


def deploy(plane, **values):
    prices = io.StringIO()
    write_catalog(catalog("small", "xlarge"), prices)
    values |= {"catalog": prices.getvalue(), "settings": {"validation-period": "200ms"}}
    install(plane, nodeSelector={"example.com/node": "elsewhere"}, **values)  # so that its own pods hold no node


def test_a_dry_run_says_how_many_nodes_would_go_and_needs_no_more_than_it_is_granted(plane):
    deploy(plane)
    plane.load([pool(), node("busy", "small"), node("idle", "small"), *deployment("web", ["busy"])])
    before = plane.list(NODE)
    replica = start_replica(plane)
    replica.wait_until(lambda: "\nebbtide_would_remove_nodes 1.0\n" in replica.get("/metrics").text)
    assert plane.list(NODE) == before
    assert "forbidden" not in replica.log().lower()


def test_a_pool_edit_sets_off_a_replacement_that_needs_no_more_than_is_granted(plane):
    deploy(plane, dryRun=False, provider={"name": "fake", "options": {"boot": "0s"}})
    plane.load([pool(consolidate_after="Never"), node("big", "xlarge"), *deployment("web", ["big"] * 2, grace=1)])
    plane.start_controllers()
    replica = start_replica(plane)
    replica.wait_until(lambda: plane.get(POOL, "default").get("status", {}).get("nodes") == 1)
    assert plane.get(LEASE, "ebbtide", RELEASE)["spec"]["holderIdentity"].startswith("ebbtide-0_")
    assert plane.names(NODE) == {"big"}

    plane.patch(POOL, "default", {"spec": {"disruption": {"consolidateAfter": "0s"}}})
    replica.wait_until(lambda: "big" not in plane.names(NODE))
    (replacement,) = plane.names(NODE)
    assert [pod["spec"]["nodeName"] for pod in plane.list(POD, "default")] == [replacement] * 2
    replica.wait_until(lambda: any(event["involvedObject"]["name"] == "big" for event in plane.list(EVENT)))
    assert "forbidden" not in replica.log().lower()
