"""Numbers as spreadsheets write them, with either decimal mark and grouped digits."""

import re
from collections.abc import Iterable

from ebbtide.model.errors import InputError

_DIGITS = re.compile(r"[0-9.,](?:[0-9.,]|[ '\u2019\u00a0\u202f](?=[0-9]{3}))*")
_SPACED = re.compile(r"[ '\u2019\u00a0\u202f]")
_AMBIGUOUS = re.compile(r"([1-9][0-9]{0,2})([.,])([0-9]{3})")
_POINT = re.compile(r"([1-9][0-9]{0,2}(,[0-9]{3})+|[0-9]*)(\.[0-9]*)?")
_COMMA = re.compile(r"([1-9][0-9]{0,2}(\.[0-9]{3})+|[0-9]*)(,[0-9]*)?")


def decimal_marks(cells: Iterable[str]) -> frozenset[str]:
    """The decimal marks that these cells use beyond doubt."""
    numbers = {match[0] for cell in cells if (match := _DIGITS.search(cell)) and not _AMBIGUOUS.fullmatch(match[0])}
    return frozenset(_decimal_mark(_SPACED.sub("", number)) for number in numbers) - {""}


def plain_number(cell: str, marks: frozenset[str], *, thousands_likely: bool) -> str:
    """The cell with a decimal point and without grouping. Its sign, exponent and unit stay.

    `1,536` may be one and a half or fifteen hundred. The `marks` of its neighbours decide, or else it is refused.
    """
    match = _DIGITS.search(cell)
    if not match:
        return cell
    number = _SPACED.sub("", match[0])
    if ambiguous := _AMBIGUOUS.fullmatch(match[0]):
        whole, separator, fraction = ambiguous.groups()
        mark = "," if "," in marks else "."
        if len(marks) > 1 or (separator != mark and not (marks and thousands_likely)):
            raise InputError(f"{number!r} is ambiguous; write {whole}{fraction} or {whole}{mark}{fraction}0")
    else:
        mark = _decimal_mark(number)
    if mark == ",":
        number = number.replace(".", "").replace(",", ".")
    elif mark == ".":
        number = number.replace(",", "")
    return cell[: match.start()] + number + cell[match.end() :]


def _decimal_mark(number: str) -> str:
    """The mark of the only style that the number is valid in, or "" if it is valid in both or neither."""
    point, comma = _POINT.fullmatch(number), _COMMA.fullmatch(number)
    return "." if point and not comma else "," if comma and not point else ""
