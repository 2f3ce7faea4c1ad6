"""What the name of an Azure VM size says for certain about the machine."""

import re

_NAME = re.compile(
    r"Standard_(?P<family>[A-Z])(?P<subfamily>[A-Z]{0,2})(?P<cpus>\d{1,4})(?P<constrained>-\d+)?(?P<features>[a-z]*)"
    r"(?:_(?P<accelerator>[A-Z][A-Z0-9]+))?(?:_v(?P<version>\d+))?"
)
_NUMBER_IS_CPUS_SINCE = {"A": 2, "B": 1, "D": 3, "E": 3, "F": 1, "L": 1, "M": 1, "N": 1}
"""In older sizes, such as D3_v2, the number is only a rank."""
_NVIDIA = ("T4", "A10", "A100", "H100", "H200")
_MOST_CPUS_WITH_REGULAR_MEMORY = 48


def describe_azure_size(name: str) -> dict[str, str]:
    """Values by what follows `sku-` in the label's key. Memory is in MiB."""
    match = _NAME.fullmatch(name)
    if not match:
        return {"name": name} if name.startswith("Standard_") else {}
    family, subfamily, cpus, constrained, features, accelerator, version = match.groups("")
    generation = int(version or 1)
    facts = {"name": name, "family": family, "version": str(generation)}
    if not accelerator:
        facts["series"] = family + subfamily + features + (f"_v{version}" if version else "")
    elif accelerator in _NVIDIA:
        facts |= {"gpu-name": accelerator, "gpu-manufacturer": "nvidia"}
    if "s" in features or subfamily == "S":
        facts["storage-premium-capable"] = "true"
    if family in _NUMBER_IS_CPUS_SINCE and family != "N":
        facts["gpu-count"] = "0"
    if family in _NUMBER_IS_CPUS_SINCE and generation >= _NUMBER_IS_CPUS_SINCE[family] and not constrained:
        facts["cpu"] = cpus
        if not subfamily and (gib := _gib_per_cpu(family, features, generation, int(cpus))):
            facts["memory"] = str(int(cpus) * gib * 1024)
    return facts


def _gib_per_cpu(family: str, features: str, generation: int, cpus: int) -> int:
    if family == "D":
        return 2 if "l" in features else 4
    if family == "E" and cpus <= _MOST_CPUS_WITH_REGULAR_MEMORY and "p" not in features:
        return 8
    return 2 if family == "F" and generation <= 2 else 0
