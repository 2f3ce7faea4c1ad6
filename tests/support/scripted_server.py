"""An API server on loopback that answers each request with the next reply of a script."""

import contextlib
import json
from typing import NamedTuple

import anyio
from aiohttp import web


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    at: float


class ScriptedServer:
    """Once the script has run out, requests get an open stream on which nothing happens."""

    def __init__(self):
        self.url, self.requests, self._script = "", [], []

    def will(self, *replies):
        self._script.extend(replies)

    def kubeconfig(self, path, **user):
        config = {
            "clusters": [{"name": "mock", "cluster": {"server": self.url}}],
            "users": [{"name": "me", "user": user}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "me"}}],
            "current-context": "mock",
        }
        path.write_text(json.dumps(config))
        return str(path)

    @contextlib.asynccontextmanager
    async def running(self):
        runner = web.ServerRunner(web.Server(self._answer, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield self
        finally:
            await runner.cleanup()

    async def _answer(self, request):
        path, query, headers = request.rel_url.raw_path, dict(request.query), request.headers
        self.requests.append(Request(request.method, path, query, headers, anyio.current_time()))
        return await (self._script.pop(0) if self._script else stream(then="hang"))(request)


def reply(body, code=200, headers=None):
    async def answer(_request):
        return web.Response(body=_encoded(body), status=code, headers=headers)

    return answer


def failure(code, message="no", headers=None, **details):
    return reply({"kind": "Status", "code": code, "message": message, "details": details}, code, headers)


def page(*items, version="1", continuation=""):
    return reply({"items": items, "metadata": {"resourceVersion": version, "continue": continuation}})


def stream(*events, then="end"):
    """Sends events, or bytes as they are, and will `then` end, hang or drop the connection."""

    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for sent in events:
            await response.write(sent if isinstance(sent, bytes) else _encoded(sent) + b"\n")
        if then == "hang":
            await anyio.sleep_forever()
        if then == "drop":
            request.transport.close()
        return response

    return answer


async def silence(_request):
    await anyio.sleep_forever()


def item(name, version="1", **metadata):
    return {"metadata": {"name": name, "resourceVersion": version, **metadata}}


def event(change, name, version, **metadata):
    return {"type": change, "object": item(name, version, **metadata)}


def _encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()
