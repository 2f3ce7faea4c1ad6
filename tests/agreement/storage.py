"""Random storage: classes, volumes, claims, attachments and limits, and the pods' use of them."""

from ebbtide.model import keys, kinds
from ebbtide_adapters.testing import manifest, requirement
from tests.agreement.placement import ZONES, node_requirement

DELETED = "2026-03-04T13:00:00Z"
LEGACY_ZONE = "failure-domain.beta.kubernetes.io/zone"

_LIMITED, _TRACKED, _UNLIMITED, _EBS = "disk.example.com", "lvm.example.com", "files.example.com", "ebs.csi.aws.com"
_CINDER = "cinder.csi.openstack.org"
_CLASSES = {
    "anywhere": _LIMITED,
    "zonal": _UNLIMITED,
    "local": "kubernetes.io/no-provisioner",
    "tracked": _TRACKED,
    "in-tree": "kubernetes.io/aws-ebs",
    "immediate": _LIMITED,
}


class Storage:
    """The `add_*` methods give a pod a volume, and put what it needs into `objects`."""

    def __init__(self, chance, nodes):
        self._chance, self._nodes, self.objects, self._shared = chance, nodes, [], {}
        for name, provisioner in _CLASSES.items():
            self._add_class(name, provisioner)
        for driver in (_LIMITED, _TRACKED):
            self._add(kinds.CSI_DRIVER, driver, spec={"storageCapacity": driver == _TRACKED})
        for node in nodes:
            drivers = [self._driver(node, name) for name in (_LIMITED, _EBS, _CINDER) if chance.random() < 0.9]
            if drivers:
                self._add(kinds.CSI_NODE, node, spec={"drivers": drivers})
        for _ in range(4):
            self._add_capacity()
        for _ in range(10):
            self._add_free_volume(chance.choice(("local", "local", "local", "zonal", "tracked")))

    def add_bound_claim(self, pod):
        chance = self._chance
        claim, volume = self._bound(pod, self._csi(_UNLIMITED) | self._reach())
        mishap = chance.randrange(20)
        if mishap < 2:
            self.objects.remove((claim, volume)[mishap])
        elif mishap == 2:
            claim["metadata"]["deletionTimestamp"] = DELETED
        elif mishap == 3:
            claim["status"] = {"phase": "Lost"}
        elif mishap == 4:
            claim["status"], claim["metadata"]["annotations"] = {"phase": "Pending"}, {}
        _mount(pod, claim)

    def add_zonal_claim(self, pod):
        chance = self._chance
        claim, volume = self._bound(pod, self._csi(_UNLIMITED))
        zones = "__".join(chance.sample(ZONES, chance.randint(1, 2)))
        volume["metadata"]["labels"] = {chance.choice((keys.ZONE, LEGACY_ZONE)): zones}
        if chance.random() < 0.3:
            volume["metadata"]["labels"][keys.REGION] = "east"
        _mount(pod, claim)

    def add_unbound_claims(self, pod):
        chance = self._chance
        for _ in range(chance.choice((1, 1, 2))):
            name = chance.choices([*_CLASSES, "missing"], (3, 4, 9, 2, 2, 1, 1))[0]
            claim = self._claim(pod, self._wish(name))
            if chance.random() < 0.1:
                claim["metadata"]["annotations"] = {"volume.kubernetes.io/selected-node": chance.choice(self._nodes)}
            if chance.random() < 0.15:
                self._add_free_volume(name)["spec"]["claimRef"] = _reference(claim)
            _mount(pod, claim)

    def add_tracked_claim(self, pod):
        _mount(pod, self._claim(pod, self._wish("tracked")))

    def add_ephemeral_volume(self, pod):
        chance = self._chance
        wish = self._wish(chance.choice(("anywhere", "zonal", "tracked", "local")))
        template = {"volumeClaimTemplate": {"spec": wish}}
        pod["spec"].setdefault("volumes", []).append({"name": "scratch", "ephemeral": template})
        if chance.random() < 0.9:
            owner = pod if "nodeName" in pod["spec"] or chance.random() < 0.9 else None
            self._claim(pod, wish, f"{pod['metadata']['name']}-scratch", owner=owner)

    def add_exclusive_claim(self, pod):
        def create():
            return self._bound(pod, self._csi(_UNLIMITED), "ReadWriteOncePod")[0]

        _mount(pod, self._share(pod, f"exclusive-{self._chance.randrange(2)}", create))

    def add_shared_claims(self, pod):
        """Claims that count towards a limit, some of them used by other pods or attached to a node already."""
        chance = self._chance

        def create():
            in_tree = {"awsElasticBlockStore": {"volumeID": f"vol-{chance.randrange(4)}"}}
            claim, volume = self._bound(pod, in_tree if chance.random() < 0.25 else self._csi(_LIMITED))
            for node in chance.sample(self._nodes, chance.randint(0, 2)):
                source = {"persistentVolumeName": volume["metadata"]["name"]}
                attacher = _LIMITED if "csi" in volume["spec"] else _EBS
                self._add(kinds.VOLUME_ATTACHMENT, spec={"attacher": attacher, "nodeName": node, "source": source})
            return claim

        for index in chance.sample(range(5), chance.randint(1, 2)):
            _mount(pod, self._share(pod, f"shared-{index}", create))

    def add_inline_disk(self, pod):
        chance = self._chance
        which, monitors = chance.choice("0001"), chance.sample(("10.0.0.1:6789", "10.0.0.2:6789"), chance.randint(1, 2))
        disks = {
            "awsElasticBlockStore": {"volumeID": f"vol-{which}"},
            "gcePersistentDisk": {"pdName": f"disk-{which}"},
            "cinder": {"volumeID": f"volume-{which}"},
            "iscsi": {"targetPortal": "10.0.0.1:3260", "iqn": f"iqn.2001-04.com.example:{which}", "lun": 0},
            "rbd": {"monitors": monitors, "image": f"image-{which}", "pool": chance.choice(("rbd", "rbd", "fast"))},
        }
        for source in chance.sample(list(disks), 2):
            disk = disks[source] | {"readOnly": chance.random() < 0.5}
            pod["spec"].setdefault("volumes", []).append({"name": source.lower(), source: disk})

    def _add(self, kind, name=None, **fields):
        self.objects.append(manifest(kind, name or self._unique(kind.name.lower()), **fields))
        return self.objects[-1]

    def _unique(self, prefix):
        return f"{prefix}-{self._chance.getrandbits(40):x}"

    def _share(self, pod, name, create):
        key = pod["metadata"]["namespace"], name
        if key not in self._shared:
            self._shared[key] = create()
        return self._shared[key]

    def _add_class(self, name, provisioner):
        mode = "Immediate" if name == "immediate" else "WaitForFirstConsumer"
        built = self._add(kinds.STORAGE_CLASS, name, provisioner=provisioner, volumeBindingMode=mode)
        if name == "zonal" or self._chance.random() < 0.15:
            zonal = [{"key": keys.ZONE, "values": self._chance.sample(ZONES, 2)}]
            terms = (zonal, [{"key": "rack", "values": ["a"]}])[: self._chance.randint(1, 2)]
            built["allowedTopologies"] = [{"matchLabelExpressions": term} for term in terms]

    def _driver(self, node, name):
        limit = {"allocatable": {"count": self._chance.randint(0, 5)}} if self._chance.random() < 0.85 else {}
        return {"name": name, "nodeID": node, **limit}

    def _add_capacity(self):
        chance = self._chance
        topology = chance.choices(({"matchLabels": {keys.ZONE: chance.choice(ZONES)}}, {}, None), (6, 1, 1))[0]
        sizes = {
            field: f"{chance.randint(1, 4)}Gi" for field in ("capacity", "maximumVolumeSize") if chance.random() < 0.7
        }
        self._add(kinds.STORAGE_CAPACITY, storageClassName="tracked", nodeTopology=topology, **sizes)

    def _add_free_volume(self, storage_class):
        chance = self._chance
        spec = {
            "storageClassName": storage_class,
            # No two are of one size, since the scheduler's choice between equals follows the order of a Go map.
            "capacity": {"storage": str(chance.randint(1, 4) * 2**30 + len(self.objects))},
            "accessModes": chance.choice((["ReadWriteOnce"], ["ReadWriteOnce", "ReadWriteMany"])),
            "volumeMode": chance.choices(("Filesystem", "Block"), (7, 1))[0],
            **self._csi(_UNLIMITED),
            **self._reach(),
        }
        status = {"phase": chance.choices(("Available", "Released"), (7, 1))[0]}
        volume = self._add(kinds.VOLUME, labels={"speed": chance.choice(("fast", "slow"))}, spec=spec, status=status)
        if chance.random() < 0.1:
            volume["metadata"]["deletionTimestamp"] = DELETED
        return volume

    def _csi(self, driver):
        return {"csi": {"driver": driver, "volumeHandle": self._unique("handle")}}

    def _reach(self):
        chance = self._chance

        def term():
            if chance.random() < 0.1:
                return {"matchFields": [requirement("metadata.name", chance.choice(self._nodes))]}
            on_hosts = requirement(keys.HOSTNAME, *chance.sample(self._nodes, 3))
            return {"matchExpressions": [chance.choice((on_hosts, node_requirement(chance)))]}

        terms = [term() for _ in range(chance.choice((0, 1, 1, 1, 1, 1, 1, 2)))]
        return {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}} if terms else {}

    def _wish(self, storage_class):
        chance = self._chance
        return {
            "storageClassName": storage_class,
            "accessModes": chance.choices((["ReadWriteOnce"], ["ReadWriteMany"]), (4, 1))[0],
            "volumeMode": chance.choices(("Filesystem", "Block"), (9, 1))[0],
            "resources": {"requests": {"storage": f"{chance.randint(1, 4)}Gi"}},
            **({"selector": {"matchLabels": {"speed": "fast"}}} if chance.random() < 0.2 else {}),
        }

    def _claim(self, pod, spec, name=None, **fields):
        return self._add(kinds.VOLUME_CLAIM, name, namespace=pod["metadata"]["namespace"], spec=spec, **fields)

    def _bound(self, pod, source, mode="ReadWriteOnce"):
        common, size = {"storageClassName": "", "accessModes": [mode]}, {"storage": "1Gi"}
        volume = self._add(kinds.VOLUME, spec={**common, "capacity": size, **source})
        spec = {**common, "resources": {"requests": size}, "volumeName": volume["metadata"]["name"]}
        claim = self._claim(
            pod, spec, annotations={"pv.kubernetes.io/bind-completed": "yes"}, status={"phase": "Bound"}
        )
        volume["spec"]["claimRef"] = _reference(claim)
        return claim, volume


def _reference(claim):
    return {field: claim["metadata"][field] for field in ("namespace", "name")}


def _mount(pod, claim):
    volumes = pod["spec"].setdefault("volumes", [])
    volumes.append({"name": f"claim-{len(volumes)}", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}})
