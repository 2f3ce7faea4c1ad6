"""`ebbtide run` against a real control plane and the emulator."""

import os

import pytest

from tests.support.cloud_scenarios import GROUP_LABELS, SCENARIOS, play


class AwsCloud:
    def __init__(self, account):
        self._aws, self._groups = account, []
        self.arguments = [
            "--provider=aws",
            *(f"--provider-option={key}={value}" for key, value in account.options.items()),
        ]
        self.environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}

    async def add_group(self, name, offering, size):
        tags = {f"k8s.io/cluster-autoscaler/node-template/label/{key}": value for key, value in GROUP_LABELS.items()}
        self._aws.add_group(
            name, size, instance_type=offering.instance_type, zones=[offering.zone], tags=tags, MaxSize=5
        )
        self._groups.append(name)

    async def step(self):
        self._aws.step()

    async def machines(self):
        return {member: name for name in self._groups for member in self._aws.members(name)}

    async def desired(self):
        return {name: self._aws.desired(name) for name in self._groups}

    async def outdate(self, name):
        self._aws.new_template_version(name)

    async def sell_out(self, name):
        self._aws.state.sold_out.add(name)


@pytest.mark.real
@pytest.mark.anyio
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
async def test_on_aws(scenario, plane, aws):
    cloud = AwsCloud(aws)
    await play(scenario, plane, cloud)
    assert aws.machines().keys() == (await cloud.machines()).keys()
