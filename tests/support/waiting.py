"""Polling for what other processes do, where virtual time cannot help."""

import inspect
import time

import anyio

_POLL_SECONDS = 0.05


def wait_until(condition, timeout=60):
    """Return the first truthy result of `condition()`. The timeout only ends a test that has already failed."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise _never(condition, timeout)
        time.sleep(_POLL_SECONDS)
    return result


async def eventually(condition, timeout=60):
    """`wait_until` for async tests. `condition` may be a plain or an async function."""
    with anyio.move_on_after(timeout):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await anyio.sleep(_POLL_SECONDS)
    raise _never(condition, timeout)


def _never(condition, timeout):
    return AssertionError(f"{getattr(condition, '__qualname__', condition)} was still false after {timeout} s")
