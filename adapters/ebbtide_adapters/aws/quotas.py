"""A group's minimum size and zone balance, in the core's terms."""

from ebbtide.model.offering import Quota
from ebbtide_adapters.aws.profiles import Profile


def quotas(profile: Profile, zone: str) -> tuple[Quota, ...]:
    """What limits the removal of the group's instances in this zone. A launch there raises each by one."""
    group = profile.group
    above_minimum = min(group.desired, len(group.counted)) - group.minimum
    size = Quota(
        f"{group.name}:size", max(0, above_minimum), f"group {group.name} has a minimum size of {group.minimum}"
    )
    sizes = profile.zone_sizes
    if not profile.rebalances or zone not in sizes:
        return (size,)
    # No zone may fall two below the largest. That holds whichever of the allowed removals happen.
    spare = max(0, sizes[zone] - max(sizes.values()) + 1)
    detail = f"group {group.name} would rebalance its zones if {zone} shrank further; suspend AZRebalance to allow it"
    return size, Quota(f"{group.name}:zone:{zone}", spare, detail)
