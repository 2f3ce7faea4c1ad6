"""Tasks that last as long as a `with` block."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def in_background(*services: Callable[[], Awaitable[object]]) -> AsyncIterator[TaskGroup]:
    """Run services until the block ends. A single failure, of either, is raised as itself and not in a group."""
    try:
        async with anyio.create_task_group() as tasks:
            for service in services:
                tasks.start_soon(_serve, service)
            yield tasks
            tasks.cancel_scope.cancel()
        return
    except BaseExceptionGroup as group:
        failure: BaseException = group
        while isinstance(failure, BaseExceptionGroup) and len(failure.exceptions) == 1:
            failure = failure.exceptions[0]
    raise failure


async def _serve(service: Callable[[], Awaitable[object]]) -> None:
    await service()
