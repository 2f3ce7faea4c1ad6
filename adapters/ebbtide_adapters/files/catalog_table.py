"""The table inside a catalog file: its delimiter, its header and its rows."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

from ebbtide.model.errors import InputError

COLUMNS = ("instance_type", "arch", "cpu", "memory", "pods", "gpus", "zone", "capacity_type", "price")
RESOURCE_PREFIX = "resource:"

_OPTIONAL = ("arch", "gpus")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50
_TOTALS = ("total", "totals", "subtotal", "grandtotal", "sum")
_SPELLINGS = {column.replace("_", ""): column for column in COLUMNS} | {
    "architecture": "arch",
    "gpu": "gpus",
    "maxpods": "pods",
    "availabilityzone": "zone",
}
_HOURLY_PRICE = re.compile(
    r"(hourly)?price(in)?(usd|eur|gbp|chf|jpy|cny|inr|cad|aud)?((per)?(hour|hr|h))?(usd|eur|gbp)?"
)
_MEMORY_WITH_UNIT = re.compile(r"memory(?:in)?([kmgt])ib?")
_QUALIFIED_NAME = re.compile(r"([a-z0-9][-a-z0-9.]*/)?[A-Za-z0-9][-\w.]*", re.ASCII)
_MEANT_AS_LABEL = re.compile(r"[-\w.]+/[-\w.]+|[-\w]+\.[-\w.]+/.*")


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: dict[str, str]
    """By column: one of COLUMNS, `resource:NAME` or a label."""


@dataclass(frozen=True, slots=True)
class Table:
    columns: list[str]
    rows: list[Row]
    memory_unit: str
    """What a header such as `Memory (GiB)` says of bare numbers, or ""."""


def read_table(text: str) -> Table:
    delimiter, header_line, header = _find_header(text)
    columns = [_column(title) for title in header]
    _check_header(header, columns, header_line)
    rows = [
        _row(line, cells, columns)
        for line, cells in _records(text, delimiter)
        if line > header_line and not _is_filler(cells, header)
    ]
    unit = _MEMORY_WITH_UNIT.fullmatch(_squeezed(header[columns.index("memory")]))
    return Table(list(filter(None, columns)), rows, f"{unit[1].upper()}i" if unit else "")


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.count("\n") > 1 and cell.count(delimiter) >= len(COLUMNS) for cell in cells):
                raise InputError("has a quote that is not closed", subject=f"line {line}")
            yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"is not valid CSV ({error})", subject=f"line {line}") from None


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """The delimiter and the early row that together give the most known columns."""
    best, most = None, 1
    beginning = "".join(islice(io.StringIO(text, newline=""), _MAX_TITLE_ROWS + 1))
    for delimiter in _DELIMITERS:
        try:
            for line, cells in _records(beginning, delimiter):
                if (known := len(set(map(_column, cells)).intersection(COLUMNS))) > most:
                    best, most = (delimiter, line, cells), known
        except InputError:
            continue  # the wrong delimiter, or a fault that reading the rows will report
    if best is None:
        workbook = "; save the workbook as CSV" if text.startswith("PK") else ""
        raise InputError(f"has no header row such as {','.join(COLUMNS)}{workbook}")
    return best


def _squeezed(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _column(title: str) -> str:
    """The column that a title names, or "" for one to ignore, such as notes."""
    if title.lower().startswith(RESOURCE_PREFIX):
        return RESOURCE_PREFIX + _restore_case(title[len(RESOURCE_PREFIX) :].strip())
    squeezed = _squeezed(title)
    if _HOURLY_PRICE.fullmatch(squeezed):
        return "price"
    if _MEMORY_WITH_UNIT.fullmatch(squeezed):
        return "memory"
    if _MEANT_AS_LABEL.fullmatch(title):
        return _restore_case(title)
    return _SPELLINGS.get(squeezed, "")


def _restore_case(name: str) -> str:
    """A domain or a built-in resource never starts with a capital, so one that does had its case changed."""
    if not name[:1].isupper():
        return name
    return re.sub(r"^(hugepages-\d+)([kmg])i$", lambda size: f"{size[1]}{size[2].upper()}i", name.lower())


def _check_header(header: list[str], columns: list[str], line: int) -> None:
    subject = f"line {line}"
    ignored = {_squeezed(title): title for title, column in zip(header, columns, strict=True) if not column}
    for column in COLUMNS:
        if column in columns:
            continue
        close = get_close_matches(_squeezed(column), ignored, n=1, cutoff=0.75)
        if close or column not in _OPTIONAL:
            hint = f"; should {ignored[close[0]][:60]!r} be {column}?" if close else ""
            raise InputError(f"the header has no column {column}{hint}", subject=subject)
    seen = set()
    for column in filter(None, columns):
        if column in seen:
            raise InputError(f"the header has the column {column} twice", subject=subject)
        if column not in COLUMNS and not _QUALIFIED_NAME.fullmatch(column.removeprefix(RESOURCE_PREFIX)):
            raise InputError(f"the column {column[:100]!r} does not name a resource or a label", subject=subject)
        seen.add(column)


def _is_filler(cells: list[str], header: list[str]) -> bool:
    """A blank row, a comment, a total, or the header again where two files were joined."""
    first = next(filter(None, cells), "")
    is_note = cells[:1] == [first] and first.startswith("#")
    return not first or is_note or _squeezed(first) in _TOTALS or [cells[0].lstrip("\ufeff"), *cells[1:]] == header


def _row(line: int, cells: list[str], columns: list[str]) -> Row:
    if any(cells[len(columns) :]):
        problem = f"has {len(cells)} cells, but the header has {len(columns)}; is a decimal comma not quoted?"
        raise InputError(problem, subject=f"line {line}")
    for column in columns[len(cells) :]:
        if column in COLUMNS and column not in _OPTIONAL:
            raise InputError(f"ends before the column {column}", subject=f"line {line}")
    return Row(line, {column: cell for column, cell in zip(columns, cells, strict=False) if column})
