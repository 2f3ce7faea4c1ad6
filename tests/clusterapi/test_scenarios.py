import pytest

from ebbtide_adapters.clusterapi import names
from tests.clusterapi.stand_in import StandIn, install_crds
from tests.support.cloud_scenarios import GROUP_LABELS, SCENARIOS, play


class ClusterApiCloud:
    def __init__(self, plane):
        install_crds(plane)
        self._capi = StandIn(plane, "fleet")
        options = (f"kubeconfig={plane.kubeconfig}", "namespace=fleet", "cluster-name=prod")
        self.arguments = ["--provider=clusterapi", *(f"--provider-option={option}" for option in options)]
        self.environment = {}

    async def add_group(self, name, offering, size):
        labels = ",".join(f"{key}={value}" for key, value in (offering.node_labels() | GROUP_LABELS).items())
        self._capi.add_group(name, size, bounds=(0, 5), annotations={f"{names.CAPACITY}labels": labels})

    async def step(self):
        self._capi.step()

    async def machines(self):
        return {found: found.removeprefix("test://").partition("-")[0] for found in self._capi.provider_ids()}

    async def desired(self):
        return {
            found["metadata"]["name"]: found["spec"]["replicas"] for found in self._capi.list(self._capi.DEPLOYMENT)
        }

    async def outdate(self, name):
        self._capi.change_template(name)

    async def sell_out(self, name):
        self._capi.sell_out()


@pytest.mark.real
@pytest.mark.anyio
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
async def test_on_cluster_api(scenario, plane):
    await play(scenario, plane, ClusterApiCloud(plane))
