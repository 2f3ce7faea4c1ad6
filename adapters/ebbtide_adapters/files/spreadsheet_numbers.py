"""Numbers as spreadsheets write them, with either decimal mark and grouped digits."""

import re
from collections.abc import Iterable

from ebbtide.model.errors import InputError

_DIGITS = re.compile(r"[0-9.,](?:[0-9.,]|[ '\u2019\u00a0\u202f](?=[0-9]{3}))*")
_SPACED = re.compile(r"[ '\u2019\u00a0\u202f]")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_POINT = re.compile(r"([1-9][0-9]{0,2}(,[0-9]{3})+|[0-9]*)(\.[0-9]*)?")
_COMMA = re.compile(r"([1-9][0-9]{0,2}(\.[0-9]{3})+|[0-9]*)(,[0-9]*)?")


class NumberStyle:
    """`1,536` may be one and a half or fifteen hundred. The file's other numbers decide, or else it is refused."""

    def __init__(self, cells: Iterable[str]) -> None:
        numbers = {match[0] for cell in cells if (match := _DIGITS.search(cell))}
        marks = {_decimal_mark(_SPACED.sub("", number)) for number in numbers if not _AMBIGUOUS.fullmatch(number)}
        self._commas = "," in marks
        self._points = "." in marks

    def plain(self, cell: str) -> str:
        """The cell with a decimal point and without grouping. Its sign, exponent and unit stay."""
        match = _DIGITS.search(cell)
        if not match:
            return cell
        number = _SPACED.sub("", match[0])
        mark = self._ambiguous_mark(number) if _AMBIGUOUS.fullmatch(match[0]) else _decimal_mark(number)
        if mark == ",":
            number = number.replace(".", "").replace(",", ".")
        elif mark == ".":
            number = number.replace(",", "")
        return cell[: match.start()] + number + cell[match.end() :]

    def _ambiguous_mark(self, number: str) -> str:
        if "," in number and self._commas and not self._points:
            return ","
        if "." in number and not self._commas:
            return "."
        whole, fraction = re.split("[.,]", number)
        mark = "," if self._commas else "."
        raise InputError(f"{number!r} is ambiguous; write {whole}{fraction} or {whole}{mark}{fraction}0")


def _decimal_mark(number: str) -> str:
    """The mark of the only style that the number is valid in, or "" if it is valid in both or neither."""
    point, comma = _POINT.fullmatch(number), _COMMA.fullmatch(number)
    return "." if point and not comma else "," if comma and not point else ""
