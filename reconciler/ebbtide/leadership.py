"""Leader election on a Lease."""

import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NoReturn

import anyio

from ebbtide.model.control import LEASE_NAME
from ebbtide.model.kinds import LEASE, Manifest
from ebbtide.ports import Clock, Cluster, ClusterError, Conflict, NotFound

log = logging.getLogger("ebbtide.leadership")

_DURATION = 15
_TENURE = 10.0
"""We stop this long after sending our last successful renewal; others wait `_DURATION` from seeing it."""
_RENEW_EVERY = 2.0


class Election:
    """Times are the event loop's own, so the replicas' clocks need not agree."""

    def __init__(self, cluster: Cluster, clock: Clock, namespace: str, identity: str) -> None:
        self._cluster, self._clock, self._namespace, self._identity = cluster, clock, namespace, identity
        self._until = -math.inf
        self._seen: tuple[str, float] = ("", 0.0)
        self._complaint = ""

    def leads(self) -> bool:
        return anyio.current_time() < self._until

    async def lead(self, work: Callable[[], Coroutine[Any, Any, object]]) -> NoReturn:
        """Run `work` whenever we hold the Lease, and cancel it before anyone else can."""
        try:
            while True:
                while not await self._try():
                    await anyio.sleep(_RENEW_EVERY)
                log.info("leading as %s", self._identity)
                with anyio.CancelScope(deadline=self._until) as tenure:
                    async with anyio.create_task_group() as tasks:
                        tasks.start_soon(work)
                        while True:
                            await anyio.sleep(_RENEW_EVERY)
                            await self._try()
                            tenure.deadline = self._until
                log.warning("no longer leading: the Lease could not be renewed")
        finally:
            await self._release()

    async def _try(self) -> bool:
        sent = anyio.current_time()
        try:
            with anyio.move_on_after(_TENURE / 2):
                held = await self._acquire()
                self._until, self._complaint = sent + _TENURE if held else -math.inf, ""
        except Conflict:
            pass
        except ClusterError as error:
            if self._complaint != str(error):
                log.warning("cannot reach the Lease: %s", error)
            self._complaint = str(error)
        return self.leads()

    async def _acquire(self) -> bool:
        now = datetime.fromtimestamp(self._clock.now(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec: Manifest = {"holderIdentity": self._identity, "leaseDurationSeconds": _DURATION, "renewTime": now}
        try:
            lease = await self._cluster.get(LEASE, LEASE_NAME, namespace=self._namespace)
        except NotFound:
            # Deleted under a leader, which goes on acting until it notices.
            if self._seen[0] and not self.leads() and anyio.current_time() < self._seen[1] + _DURATION + _RENEW_EVERY:
                return False
            metadata = {"name": LEASE_NAME, "namespace": self._namespace}
            manifest = {"apiVersion": LEASE.api_version, "kind": LEASE.name, "metadata": metadata}
            await self._cluster.create(LEASE, {**manifest, "spec": {**spec, "acquireTime": now}})
            return True
        version, held = lease["metadata"]["resourceVersion"], lease.get("spec") or {}
        if version != self._seen[0]:
            self._seen = version, anyio.current_time()
        if held.get("holderIdentity") != self._identity:
            expires = self._seen[1] + (held.get("leaseDurationSeconds") or _DURATION)
            if held.get("holderIdentity") and anyio.current_time() < expires:
                return False
            spec |= {"acquireTime": now, "leaseTransitions": (held.get("leaseTransitions") or 0) + 1}
        await self._patch(version, spec)
        return True

    async def _patch(self, version: str, spec: Manifest) -> None:
        patch = {"metadata": {"resourceVersion": version}, "spec": spec}
        await self._cluster.patch(LEASE, LEASE_NAME, patch, namespace=self._namespace)

    async def _release(self) -> None:
        """Shorten the Lease, leaving a moment for calls that were cancelled on their way."""
        led, self._until = self.leads(), -math.inf
        if led:
            with anyio.move_on_after(2, shield=True), suppress(ClusterError):
                lease = await self._cluster.get(LEASE, LEASE_NAME, namespace=self._namespace)
                if lease["spec"].get("holderIdentity") == self._identity:
                    await self._patch(lease["metadata"]["resourceVersion"], {"leaseDurationSeconds": 2})
