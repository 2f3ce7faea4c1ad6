"""Ebbtide inside a FastAPI service. Every worker runs a Reconciler, and a Lease lets one of them act.

    PROVIDER=fake CATALOG=examples/demo/catalog.csv uvicorn --app-dir examples fastapi_host:app --workers 2

It acts on the cluster of the current kubeconfig context. Add your service's authentication before exposing it.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from fastapi import FastAPI, Request, Response

from ebbtide import ProviderContext, Reconciler, Settings
from ebbtide_adapters.files import read_catalog
from ebbtide_adapters.http import Answer, Monitor
from ebbtide_adapters.kubernetes import connect
from ebbtide_adapters.providers import load_provider


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, object]]:
    async with connect() as cluster:
        context = ProviderContext(catalog=read_catalog(os.environ["CATALOG"]), cluster=cluster)
        async with load_provider(os.environ["PROVIDER"], context) as provider, anyio.create_task_group() as tasks:
            reconciler = Reconciler(cluster, provider, settings=Settings(leader_elect=True))
            monitor = Monitor(reconciler.statistics)
            tasks.start_soon(reconciler.run)  # not awaited, so that the service starts while the API server is down
            tasks.start_soon(monitor.measure_lag)
            yield {"reconciler": reconciler, "monitor": monitor}
            tasks.cancel_scope.cancel()


app = FastAPI(lifespan=lifespan)


def respond(answer: Answer) -> Response:
    return Response(answer.body, answer.status, media_type=answer.content_type)


# The handlers are async, since FastAPI runs the others in threads and a Reconciler belongs to its event loop.
@app.get("/metrics")
async def metrics(request: Request) -> Response:
    return respond(request.state.monitor.metrics())


@app.get("/healthz")
async def health(request: Request) -> Response:
    return respond(request.state.monitor.health())


@app.get("/readyz")
async def readiness(request: Request) -> Response:
    return respond(request.state.monitor.readiness())


@app.get("/worker")
async def worker(request: Request) -> dict[str, object]:
    """Only the leader knows which nodes are leaving."""
    statistics = request.state.reconciler.statistics()
    return {
        "leading": statistics.leading,
        "leaving": [node for command in statistics.running for node in command.nodes],
    }


@app.put("/pause", status_code=204)
async def pause(request: Request) -> None:
    """A pause is stored in the cluster, so it does not matter which worker is asked."""
    await request.state.reconciler.pause()


@app.delete("/pause", status_code=204)
async def resume(request: Request) -> None:
    await request.state.reconciler.resume()
