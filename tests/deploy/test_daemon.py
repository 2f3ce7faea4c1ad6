"""Runs what the chart's pod would run: its arguments, its environment and its ServiceAccount's token."""

import io
import re
import sys

import httpx
import pytest

from ebbtide.model.kinds import CONFIG_MAP, DEPLOYMENT, EVENT, LEASE, NODE, POD, POOL
from ebbtide_adapters.files import write_catalog
from ebbtide_adapters.testing import catalog, deployment, node, pool
from tests.support.chart import RELEASE, install
from tests.support.waiting import wait_until

pytestmark = pytest.mark.real

POD_FIELDS = {"metadata.name": "ebbtide-0", "spec.nodeName": "elsewhere"}


class Replica:
    def __init__(self, plane):
        self._plane = plane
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
        command = [sys.executable, "-m", "ebbtide_adapters.cli", *arguments]
        self._process = plane.spawn(command, name="replica", env=environment)
        self._port = self.wait_until(lambda: re.search(r'"port":\s*(\d+)', self.log()))[1]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            self.wait_until(lambda probe=probe: self.get(container[probe]["httpGet"]["path"]).is_success)

    def log(self):
        return self._plane.log("replica")

    def get(self, path):
        return httpx.get(f"http://127.0.0.1:{self._port}{path}", timeout=30, trust_env=False)

    def wait_until(self, condition):
        def while_running():
            assert self._process.poll() is None
            return condition()

        try:
            return wait_until(while_running, timeout=120)
        except AssertionError as error:
            error.add_note(self.log()[-5000:])
            raise


def deploy(plane, **values):
    prices = io.StringIO()
    write_catalog(catalog("small", "xlarge"), prices)
    install(plane, catalog=prices.getvalue(), settings={"validation-period": "200ms"}, **values)


def node_names(plane):
    return {found["metadata"]["name"] for found in plane.list(NODE)}


def test_a_dry_run_says_how_many_nodes_would_go_and_needs_no_more_than_it_is_granted(plane):
    deploy(plane)
    plane.load([pool(), node("busy", "small"), node("idle", "small"), *deployment("web", ["busy"])])
    before = plane.list(NODE)
    replica = Replica(plane)
    replica.wait_until(lambda: "\nebbtide_would_remove_nodes 1.0\n" in replica.get("/metrics").text)
    assert plane.list(NODE) == before
    assert "forbidden" not in replica.log().lower()


def test_a_pool_edit_sets_off_a_replacement_that_needs_no_more_than_is_granted(plane):
    deploy(plane, dryRun=False, provider={"name": "fake", "options": {"boot": "0s"}})
    plane.load([pool(consolidate_after="Never"), node("big", "xlarge"), *deployment("web", ["big"] * 2, grace=1)])
    plane.start_controllers()
    replica = Replica(plane)
    replica.wait_until(lambda: plane.get(POOL, "default").get("status", {}).get("nodes") == 1)
    assert plane.get(LEASE, "ebbtide", RELEASE)["spec"]["holderIdentity"].startswith("ebbtide-0_")
    assert node_names(plane) == {"big"}

    plane.patch(POOL, "default", {"spec": {"disruption": {"consolidateAfter": "0s"}}})
    replica.wait_until(lambda: "big" not in node_names(plane))
    (replacement,) = node_names(plane)
    assert [pod["spec"]["nodeName"] for pod in plane.list(POD, "default")] == [replacement] * 2
    replica.wait_until(lambda: any(event["involvedObject"]["name"] == "big" for event in plane.list(EVENT)))
    assert "forbidden" not in replica.log().lower()
