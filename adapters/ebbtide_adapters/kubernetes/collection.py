"""The objects of one kind that match a query, read a page at a time."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ebbtide.model.kinds import Kind, Manifest
from ebbtide.ports import ClusterUnavailable
from ebbtide_adapters.kubernetes.pacer import Pacer
from ebbtide_adapters.kubernetes.transport import Transport, parse, path_of

# A page is parsed in one go, so its size in bytes decides how long the loop is held: a few milliseconds for this.
_PAGE_BYTES = 400_000
_FIRST_PAGE_ITEMS = 50
_MAX_PAGE_ITEMS = 500


@dataclass(frozen=True, slots=True)
class Page:
    items: list[Manifest]
    version: str
    continuation: str
    """Empty on the last page."""
    next_limit: int


class Collection:
    def __init__(
        self, transport: Transport, pacer: Pacer, kind: Kind, namespace: str | None, fields: Mapping[str, str] | None
    ) -> None:
        self.transport, self.pacer, self.kind = transport, pacer, kind
        self.path = path_of(kind, namespace)
        self.query = {"fieldSelector": _field_selector(fields)} if fields else {}

    async def page(self, after: Page | None) -> Page:
        position: dict[str, str | int] = (
            {"limit": after.next_limit, "continue": after.continuation} if after else {"limit": _FIRST_PAGE_ITEMS}
        )
        body = await self.transport.fetch("GET", self.path, {**self.query, **position})
        return await self.pacer.once(self._read_page, body)

    def _read_page(self, body: bytes) -> Page:
        reply = parse(body) or {}
        try:
            items = [trimmed(item) for item in reply["items"] or ()]
            version, continuation = reply["metadata"]["resourceVersion"], reply["metadata"].get("continue") or ""
        except (KeyError, TypeError, AttributeError) as error:
            raise ClusterUnavailable(f"GET {self.path}: the reply is not a list of objects") from error
        fitting = len(items) * _PAGE_BYTES // len(body) if items else _FIRST_PAGE_ITEMS
        return Page(items, version, continuation, max(1, min(fitting, _MAX_PAGE_ITEMS)))


def trimmed(manifest: Any) -> Manifest:
    """Drops managedFields, which are often half of an object and of no use to us."""
    result: Manifest = manifest
    result["metadata"].pop("managedFields", None)
    return result


def _field_selector(fields: Mapping[str, str]) -> str:
    return ",".join(name + "=" + re.sub(r"[\\,=]", r"\\\g<0>", value) for name, value in fields.items())
