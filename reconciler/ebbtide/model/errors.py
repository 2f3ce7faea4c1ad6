"""The error for input that cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A manifest, catalog or setting is wrong. The message names as much of file, object and field as is known."""

    def __init__(self, problem: str, *, field: str = "", subject: str = "", source: str = "") -> None:
        super().__init__(problem)
        self.problem, self.field, self.subject, self.source = problem, field, subject, source

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source, self.subject, self.field, self.problem) if part)


@contextmanager
def reading(field: str) -> Iterator[None]:
    """Blame `field` for whatever goes wrong while a loosely typed manifest is read. Nested uses join their paths."""
    try:
        yield
    except InputError as error:
        error.field = ".".join(part for part in (field, error.field) if part)
        raise
    except KeyError as error:
        raise InputError("is missing", field=".".join(filter(None, (field, str(error.args[0]))))) from error
    except (TypeError, AttributeError, ValueError, IndexError, OverflowError) as error:
        raise InputError(f"has the wrong type or form ({error})", field=field) from error
