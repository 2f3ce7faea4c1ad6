"""What the groups can launch, and what a whole region sells."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ebbtide.model import keys
from ebbtide.model.offering import ON_DEMAND, SPOT, Offering
from ebbtide_adapters.aws.groups import Machine
from ebbtide_adapters.aws.instance_types import InstanceType, InstanceTypes
from ebbtide_adapters.aws.prices import Prices, Sale
from ebbtide_adapters.aws.profiles import Profile
from ebbtide_adapters.aws.quotas import quotas
from ebbtide_adapters.files import complete_catalog


class Offerings:
    def __init__(self, region: str, instance_types: InstanceTypes, prices: Prices, catalog: Iterable[Offering]) -> None:
        self._region = region
        self._instance_types = instance_types
        self._prices = prices
        self._stated_sizes = {row.instance_type: row.allocatable for row in catalog}

    async def of_groups(self, profiles: list[Profile], machines: Mapping[str, Machine]) -> list[Offering]:
        """What each group is expected to launch next. All else that it may run is listed too, as unavailable."""
        await self._prices.refresh([sale for profile in profiles if profile.linux for sale in _sales(profile)])
        zone_ids = await self._instance_types.zone_ids()
        expected: list[Offering] = []
        others: dict[Sale, Offering] = {}
        for profile in profiles:
            types = await self._instance_types.describe(profile.sold_in.keys())
            plain = [
                self._offering(sale, types[sale[0]], zone_ids, managed=profile.managed)
                for sale in _sales(profile)
                if sale[0] in types
            ]
            expected += _next_launches(profile, [self._in_group(each, profile) for each in plain], types, machines)
            if profile.linux:
                others |= {each.key[:3]: replace(each, available=0) for each in plain}
        listed = {offering.key[:3] for offering in expected}
        return expected + [offering for sale, offering in others.items() if sale not in listed]

    async def of_region(self) -> list[Offering]:
        """Every priced type in every zone, labelled as Karpenter labels its nodes."""
        types = await self._instance_types.describe()
        zones, zone_ids = await self._instance_types.zones(), await self._instance_types.zone_ids()
        sales = [
            (name, zone, capacity_type)
            for name, instance_type in sorted(types.items())
            for zone in sorted(zones.get(name, ()))
            for capacity_type in (ON_DEMAND, SPOT)
            if instance_type.architecture and capacity_type in instance_type.usage_classes
        ]
        await self._prices.load(sales)
        labels = {name: instance_type.karpenter_labels() for name, instance_type in types.items()}
        plain = [self._offering(sale, types[sale[0]], zone_ids) for sale in sales if self._prices.of(sale) is not None]
        return complete_catalog(
            [replace(each, labels={**each.labels, **labels[each.instance_type]}) for each in plain], []
        )

    def _offering(
        self, sale: Sale, instance_type: InstanceType, zone_ids: Mapping[str, str], *, managed: bool = False
    ) -> Offering:
        name, zone, capacity_type = sale
        labels = {
            keys.ARCH: instance_type.architecture,
            keys.REGION: self._region,
            "topology.k8s.aws/zone-id": zone_ids.get(zone),
            "topology.ebs.csi.aws.com/zone": zone,
        }
        return Offering(
            name,
            zone,
            capacity_type,
            self._prices.of(sale),
            {**instance_type.allocatable(managed=managed), **self._stated_sizes.get(name, {})},
            {key: value for key, value in labels.items() if value},
        )

    def _in_group(self, offering: Offering, profile: Profile) -> Offering:
        group = profile.group
        return replace(
            offering,
            price=self._prices.of(offering.key[:3], linux=profile.linux),
            allocatable={**offering.allocatable, **profile.resources},
            labels={**offering.labels, **profile.labels},
            taints=tuple(profile.taints),
            group=group.name,
            available=0 if profile.hold or group.growth_obstacle else group.maximum - group.desired,
            refills=tuple(quota.key for quota in quotas(profile, offering.zone)),
        )


def _sales(profile: Profile) -> list[Sale]:
    """In the group's order of priority."""
    group = profile.group
    sales = (
        (name, zone, capacity_type)
        for template in profile.templates
        for name in template.instance_types
        for zone in group.zones
        for capacity_type in (group.capacity_types if template.capacity_type == ON_DEMAND else [template.capacity_type])
        if zone in profile.sold_in.get(name, ())
    )
    return list(dict.fromkeys(sales))


def _next_launches(
    profile: Profile, possible: list[Offering], types: Mapping[str, InstanceType], machines: Mapping[str, Machine]
) -> list[Offering]:
    """For each zone where the group may grow, what to plan on. No call can choose the type or the market."""
    group = profile.group
    if len(group.capacity_types) > 1:
        running = [machines[member.id].capacity_type for member in group.counted if member.id in machines]
        market = ON_DEMAND if running.count(ON_DEMAND) < group.on_demand_target(group.desired + 1) else SPOT
        possible = [offering for offering in possible if offering.capacity_type == market]

    def rank(offering: Offering) -> tuple[float, ...]:
        price = math.inf if offering.price is None else offering.price
        if offering.capacity_type == SPOT:
            # Any type may come, so count on no more room than the smallest has, at the dearest price for it.
            size = types[offering.instance_type]
            return size.vcpus, size.memory_mib, -price
        by_price = group.distribution.get("OnDemandAllocationStrategy") == "lowest-price" or any(
            len(template.instance_types) > 1 for template in profile.templates
        )
        return (price,) if by_price else ()

    zones = profile.smallest_zones if profile.rebalances else group.zones
    choices = ([offering for offering in possible if offering.zone == zone] for zone in zones)
    return [min(choice, key=rank) for choice in choices if choice]
