"""Labels that pools select on and catalogs rarely have, derived from the names of types and zones."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ebbtide.model import keys
from ebbtide.model.kinds import Manifest
from ebbtide.model.offering import Offering
from ebbtide_adapters.files.azure_sizes import describe_azure_size
from ebbtide_adapters.files.ec2_types import describe_ec2_type

_EC2_PREFIXES = ("karpenter.k8s.aws/instance-", "eks.amazonaws.com/instance-")
_AZURE_PREFIXES = ("karpenter.azure.com/sku-",)
_AWS_ZONE = re.compile(r"([a-z]{2}(?:-gov)?-[a-z]+-\d)(?:[a-z]|-[a-z]{3}-\d[a-z])")
_GOOGLE_ZONE = re.compile(r"((?:africa|asia|australia|europe|me|northamerica|southamerica|us)-[a-z]+\d+)-[a-z]")
_AZURE_ZONE = re.compile(r"([a-z]+\d?)-[1-3]")


def complete_catalog(offerings: Iterable[Offering], node_manifests: Iterable[Manifest] = ()) -> list[Offering]:
    """Add the labels that follow from each offering's type and zone. A label that it already has stays.

    Live nodes tell the region of a zone whose name does not.
    """
    regions = _regions_by_zone(node_manifests)
    completed = []
    for offering in offerings:
        labels = _machine_labels(offering)
        if region := regions.get(offering.zone) or _region_in_name(offering):
            labels[keys.REGION] = region
        completed.append(replace(offering, labels={**labels, **offering.labels}))
    return completed


def _machine_labels(offering: Offering) -> dict[str, str]:
    prefixes: tuple[str, ...] = _EC2_PREFIXES
    facts = describe_ec2_type(offering.instance_type)
    if not facts:
        prefixes, facts = _AZURE_PREFIXES, describe_azure_size(offering.instance_type)
    elif offering.allocatable.get(keys.GPU):
        facts["gpu-manufacturer"] = "nvidia"
    if _exceeds(offering, facts):
        # Another cloud uses the same style of name for another machine.
        facts = {name: value for name, value in facts.items() if name not in ("cpu", "memory")}
    labels: dict[str, str] = {}
    for name, value in facts.items():
        spellings = [prefix + name for prefix in prefixes]
        stated = next((offering.labels[key] for key in spellings if key in offering.labels), value)
        labels |= dict.fromkeys(spellings, stated)
    return labels


def _exceeds(offering: Offering, facts: Mapping[str, str]) -> bool:
    """Whether pods can use more than the machine is supposed to have."""
    return any(
        offering.allocatable.get(name, 0) > int(facts[name]) * unit
        for name, unit in (("cpu", 1000), ("memory", 2**20))
        if name in facts
    )


def _region_in_name(offering: Offering) -> str:
    patterns = (_AZURE_ZONE,) if offering.instance_type.startswith("Standard_") else (_AWS_ZONE, _GOOGLE_ZONE)
    return next((match[1] for pattern in patterns if (match := pattern.fullmatch(offering.zone))), "")


def _regions_by_zone(node_manifests: Iterable[Manifest]) -> dict[str, str]:
    seen: dict[str, set[str]] = {}
    for node in node_manifests:
        labels = node["metadata"].get("labels")
        if isinstance(labels, dict) and labels.get(keys.ZONE) and labels.get(keys.REGION):
            seen.setdefault(str(labels[keys.ZONE]), set()).add(str(labels[keys.REGION]))
    return {zone: regions.pop() for zone, regions in seen.items() if len(regions) == 1}
