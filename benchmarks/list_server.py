"""A read-only API server on loopback, for clusters too large to load into a real one in reasonable time."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from http import HTTPStatus
from multiprocessing import get_context
from multiprocessing.connection import Connection

import orjson
from aiohttp import web

from benchmarks.harness import Sample
from ebbtide.model.kinds import kind_of
from ebbtide_adapters.kubernetes.transport import path_of

EXPIRE = "/expire"
"""A POST here ends every watch with 410 Gone, so that clients list again."""

_GONE = {"type": "ERROR", "object": {"kind": "Status", "code": HTTPStatus.GONE, "message": "too old resource version"}}
_CHANGED_ONE_IN = 10


class _Collections:
    def __init__(self, sample: Sample) -> None:
        self._items: dict[str, list[bytes]] = defaultdict(list)
        self._version, self._expired = 1, asyncio.Event()
        for manifest in sample.read()[0]:
            if kind := kind_of(manifest):
                manifest["metadata"]["resourceVersion"] = "1"
                self._items[path_of(kind, None)].append(bytes(memoryview(orjson.dumps(manifest))))

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == EXPIRE:
            self._version += 1
            self._expired.set()
            self._expired = asyncio.Event()
            return web.Response()
        if request.method != "GET":
            return web.Response(status=HTTPStatus.METHOD_NOT_ALLOWED)
        return await self._watch(request) if "watch" in request.query else self._page(request)

    def _page(self, request: web.BaseRequest) -> web.Response:
        """After an expiry, some objects have a new version, as they would after an outage."""
        items, start = self._items[request.path], int(request.query.get("continue", 0))
        end = start + int(request.query["limit"])
        page, current = items[start:end], b'"resourceVersion":"%d"' % self._version
        page[::_CHANGED_ONE_IN] = [item.replace(b'"resourceVersion":"1"', current) for item in page[::_CHANGED_ONE_IN]]
        position = b'{%b,"continue":"%b"}' % (current, b"%d" % end if end < len(items) else b"")
        return web.Response(body=b'{"metadata":%b,"items":[%b]}' % (position, b",".join(page)))

    async def _watch(self, request: web.BaseRequest) -> web.StreamResponse:
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(TimeoutError):
            if int(request.query["resourceVersion"]) == self._version:
                await asyncio.wait_for(self._expired.wait(), int(request.query["timeoutSeconds"]))
            await response.write(orjson.dumps(_GONE) + b"\n")
        return response


@contextlib.contextmanager
def serving(sample: Sample) -> Iterator[str]:
    """Yields the URL. The server has a process of its own, so that its work is not counted as the client's."""
    context = get_context("spawn")
    receiving, sending = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sample, sending))
    process.start()
    sending.close()
    try:
        yield f"http://127.0.0.1:{receiving.recv()}"
    finally:
        process.kill()
        process.join()


def _serve(sample: Sample, port: Connection) -> None:
    async def listen() -> None:
        runner = web.ServerRunner(web.Server(_Collections(sample).answer, handler_cancellation=True))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        port.send(runner.addresses[0][1])
        await asyncio.Event().wait()

    asyncio.run(listen())
