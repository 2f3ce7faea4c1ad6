"""Asks the host whether a disruption may go ahead."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import anyio
import anyio.lowlevel

from ebbtide.model.budget import Reason

log = logging.getLogger("ebbtide.admission")


@dataclass(frozen=True, slots=True)
class Disruption:
    """One node that is about to be tainted."""

    node: str
    pool: str
    method: str
    reason: Reason
    pods: tuple[str, ...]
    """`namespace/name` of the pods that would have to move."""


Veto = Callable[[Disruption], Awaitable[str | None]]
"""Returns why the node must stay, or None to let it go. If it raises or takes too long, the node stays."""


async def objection(vetoes: Sequence[Veto], disruption: Disruption, timeout: float) -> str:
    for veto in vetoes:
        try:
            with anyio.fail_after(timeout):
                if answer := await veto(disruption):
                    return f"vetoed: {answer}"
        except TimeoutError:
            return "a veto did not answer in time"
        except anyio.get_cancelled_exc_class():
            await anyio.lowlevel.checkpoint_if_cancelled()  # otherwise it awaited something that its host cancelled
            return "a veto was cancelled"
        except Exception as error:
            log.exception("a veto failed", extra={"node": disruption.node})
            return f"a veto failed: {error!r}"
    return ""
