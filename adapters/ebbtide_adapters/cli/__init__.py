"""The `ebbtide` command."""

import os
from collections.abc import Sequence

__all__ = ["main"]

_THREAD_POOLS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status: 0 done, 1 failed, 2 bad input."""
    # Importing NumPy starts a thread with its own buffers for each core of the machine, and we use none of them.
    for variable in _THREAD_POOLS:
        os.environ.setdefault(variable, "1")
    try:
        from ebbtide_adapters.cli.failures import exit_status
    except KeyboardInterrupt:
        return 1

    def dispatch() -> None:
        from ebbtide_adapters.cli.root import ebbtide

        ebbtide.main(arguments, prog_name="ebbtide", standalone_mode=False)

    return exit_status(dispatch)
