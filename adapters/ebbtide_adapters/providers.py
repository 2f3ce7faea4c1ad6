"""Finds cloud providers by name, and helps them check their options."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from difflib import get_close_matches
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ebbtide.model.errors import InputError
from ebbtide.ports import CloudProvider, ProviderContext

__all__ = ["load_provider", "provider_names", "read_options"]

_ENTRY_POINT_GROUP = "ebbtide.providers"
_PROVIDER_METHODS = tuple(name for name in vars(CloudProvider) if not name.startswith("_"))

_Opener = Callable[[ProviderContext], AbstractAsyncContextManager[CloudProvider]]


def provider_names() -> list[str]:
    """The installed providers. None of them is imported."""
    return sorted(entry_points(group=_ENTRY_POINT_GROUP).names)


@asynccontextmanager
async def load_provider(name: str, context: ProviderContext) -> AsyncIterator[CloudProvider]:
    """Open an installed provider. Raises InputError if it is unknown, cannot be imported or refuses its options."""
    try:
        opening = _import_opener(_find(name))(context)
        if not isinstance(opening, AbstractAsyncContextManager):
            raise InputError("its entry point must return an async context manager")
    except InputError as error:
        error.subject = error.subject or f"provider {name}"
        raise
    opened = False
    try:
        async with opening as provider:
            if missing := [method for method in _PROVIDER_METHODS if not callable(getattr(provider, method, None))]:
                raise InputError(f"lacks the methods {', '.join(missing)}")
            opened = True
            yield provider
    except InputError as error:
        if not opened:
            error.subject = error.subject or f"provider {name}"
        raise


def read_options(options: Mapping[str, str], parsers: Mapping[str, Callable[[str], Any]]) -> dict[str, Any]:
    """Parse the given options into keyword arguments, so that `boot-time` becomes `boot_time`.

    `parsers` has a function for each known option, which raises ValueError for a wrong value. An unknown option or a
    wrong value is an InputError that names it.
    """
    arguments = {}
    for key, text in options.items():
        if key not in parsers:
            raise InputError(_unknown(key, parsers, "options"), field=f"option {key[:60]}")
        try:
            arguments[key.replace("-", "_")] = parsers[key](text)
        except ValueError as error:
            raise InputError(str(error), field=f"option {key}") from error
    return arguments


def _find(name: str) -> EntryPoint:
    found = {entry.value: entry for entry in entry_points(group=_ENTRY_POINT_GROUP, name=name)}
    if not found:
        raise InputError(_unknown(name, provider_names(), "installed providers"))
    if len(found) > 1:
        raise InputError(f"is claimed by {' and '.join(sorted(found))}; uninstall all but one")
    return next(iter(found.values()))


def _import_opener(entry: EntryPoint) -> _Opener:
    try:
        opener: _Opener = entry.load()
    except ModuleNotFoundError as error:
        raise InputError(f"needs the module {error.name}; {_how_to_install(entry)}") from error
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot be loaded from {entry.value} ({error}); reinstall its package") from error
    return opener


def _how_to_install(entry: EntryPoint) -> str:
    if entry.dist is None:
        return "install it"
    if entry.name in (entry.dist.metadata.get_all("Provides-Extra") or ()):
        return f"install it with: pip install '{entry.dist.name}[{entry.name}]'"
    return f"reinstall {entry.dist.name} with its dependencies"


def _unknown(word: str, known: Collection[str], plural: str) -> str:
    if not known:
        return f"is unknown; there are no {plural}"
    suggestion = "".join(f" (did you mean {match}?)" for match in get_close_matches(word[:60], known, n=1))
    return f"is unknown{suggestion}; the {plural} are {', '.join(sorted(known))}"
