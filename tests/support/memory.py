"""Shorthands for tests of the in-memory cluster."""

from ebbtide.ports import Observer


async def evict(world, name, grace=None):
    uid = world.pods[f"default/{name}"]["metadata"]["uid"]
    await world.cluster.evict("default", name, uid=uid, grace=grace)


def pods_of(world, app):
    """Those that are not on their way out."""
    pods = (pod for pod in world.pods.values() if "deletionTimestamp" not in pod["metadata"])
    return [pod for pod in pods if pod["metadata"].get("labels", {}).get("app") == app]


def homes(world, app):
    return sorted(pod["spec"].get("nodeName", "") for pod in pods_of(world, app))


def condition(manifest, name):
    return next((entry for entry in manifest["status"].get("conditions", ()) if entry["type"] == name), {})


def is_ready(manifest):
    return condition(manifest, "Ready").get("status") == "True"


class Transcript(Observer):
    """A watch's calls, as words."""

    def __init__(self):
        self.heard = []

    def listing(self):
        self.heard.append("listing")

    def changed(self, manifest):
        self.heard.append(f"changed {manifest['metadata']['name']}")

    def deleted(self, manifest):
        self.heard.append(f"deleted {manifest['metadata']['name']}")

    def synced(self):
        self.heard.append("synced")

    def stale(self, error):
        self.heard.append("stale")
