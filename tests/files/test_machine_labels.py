import pytest

from ebbtide.model import keys
from ebbtide.model.offering import Offering
from ebbtide_adapters.files import complete_catalog

EC2, EKS, AZURE = "karpenter.k8s.aws/instance-", "eks.amazonaws.com/instance-", "karpenter.azure.com/sku-"


def labels_of(instance_type, zone="", allocatable=None, labels=None, nodes=()):
    offering = Offering(instance_type, zone, "on-demand", 1.0, allocatable or {"cpu": 900}, labels or {})
    return complete_catalog([offering], nodes)[0].labels


@pytest.mark.parametrize("prefix", [EC2, EKS])
@pytest.mark.parametrize(
    ("instance_type", "expected"),
    [
        ("c7gn.2xlarge", {"category": "c", "family": "c7gn", "generation": "7", "size": "2xlarge"}),
        ("r6a.large", {"cpu": "2", "memory": "16384", "cpu-manufacturer": "amd", "hypervisor": "nitro"}),
        ("m7i-flex.xlarge", {"family": "m7i-flex", "capability-flex": "true", "cpu-manufacturer": "intel"}),
        ("t3.micro", {"cpu": "2", "memory": "1024", "gpu-count": None}),
        ("g5.12xlarge", {"gpu-count": "4", "gpu-name": "a10g", "gpu-manufacturer": "nvidia"}),
        ("m5.metal", {"size": "metal", "cpu": None, "memory": None, "hypervisor": None}),
        ("c4.8xlarge", {"generation": "4", "cpu": None}),
        ("c5n.large", {"cpu": "2", "memory": None}),
    ],
)
def test_an_ec2_name_gives_what_is_certain_and_no_more(prefix, instance_type, expected):
    labels = labels_of(instance_type)
    assert {name: labels.get(prefix + name) for name in expected} == expected


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("Standard_D8pls_v5", {"family": "D", "series": "Dpls_v5", "version": "5", "cpu": "8", "memory": "16384"}),
        ("Standard_E4s_v3", {"name": "Standard_E4s_v3", "memory": "32768", "storage-premium-capable": "true"}),
        ("Standard_NC8as_T4_v3", {"family": "N", "gpu-name": "T4", "cpu": "8", "memory": None, "gpu-count": None}),
        ("Standard_D3_v2", {"family": "D", "cpu": None}),
        ("Standard_E8-2s_v5", {"cpu": None}),
        ("Standard_B2s", {"version": "1", "cpu": "2"}),
    ],
)
def test_an_azure_name_gives_what_is_certain_and_no_more(size, expected):
    labels = labels_of(size)
    assert {name: labels.get(AZURE + name) for name in expected} == expected


def test_another_name_gives_nothing():
    assert labels_of("rack-server", "basement-1") == {}


def test_a_size_that_the_catalog_contradicts_is_not_derived():
    assert EC2 + "cpu" not in labels_of("m5.large", allocatable={"cpu": 8000})


def test_the_catalogs_own_columns_win_in_both_spellings():
    labels = labels_of("m5.large", "us-east-1a", labels={EC2 + "cpu": "1", keys.REGION: "lab"})
    assert (labels[EC2 + "cpu"], labels[EKS + "cpu"], labels[keys.REGION]) == ("1", "1", "lab")


@pytest.mark.parametrize(
    ("instance_type", "zone", "region"),
    [
        ("m5.large", "eu-central-1b", "eu-central-1"),
        ("m5.large", "us-west-2-lax-1a", "us-west-2"),
        ("n2-standard-4", "europe-west4-a", "europe-west4"),
        ("Standard_B2s", "westus2-3", "westus2"),
    ],
)
def test_a_clouds_zone_names_its_region(instance_type, zone, region):
    assert labels_of(instance_type, zone)[keys.REGION] == region


def test_live_nodes_tell_the_region_of_any_zone_if_they_agree():
    north, south = ({"metadata": {"labels": {keys.ZONE: "1", keys.REGION: region}}} for region in ("north", "south"))
    assert labels_of("rack-server", "1", nodes=[north, {"metadata": {}}]) == {keys.REGION: "north"}
    assert labels_of("rack-server", "1", nodes=[north, south]) == {}
