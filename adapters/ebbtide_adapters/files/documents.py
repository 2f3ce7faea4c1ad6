"""The JSON or YAML documents in a file. The content decides the format, not the name."""

import json
import re
from typing import Any

import orjson

from ebbtide.model.errors import InputError
from ebbtide_adapters.files.sources import MIB, decode, read_bytes
from ebbtide_adapters.files.yaml_documents import parse_yaml

MAX_JSON_BYTES = 1024 * MIB
MAX_YAML_BYTES = 128 * MIB
_MAX_FLOW_YAML_BYTES = 4 * MIB

_JSON_START = re.compile(r"\s*[{\[]")
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LOG_START = re.compile(r"==== START logs for (.*) ====\r?\n")


def read_documents(path: str) -> list[Any]:
    data = read_bytes(path, MAX_JSON_BYTES)
    try:
        return [orjson.loads(data)]
    except orjson.JSONDecodeError:
        pass  # leaving this block frees the copy of the text that the error holds
    text = decode(data)
    del data
    return _parse_text(_without_logs(text))


def _parse_text(text: str) -> list[Any]:
    if not _JSON_START.match(text):
        if len(text) > MAX_YAML_BYTES:
            raise InputError(f"is larger than the limit of {MAX_YAML_BYTES // MIB} MiB for YAML; use JSON")
        return parse_yaml(text)
    try:
        return _parse_json_stream(text)
    except InputError as json_error:
        if len(text) > _MAX_FLOW_YAML_BYTES:
            raise
        try:
            return parse_yaml(text)  # it can start with a brace too
        except InputError:
            raise json_error from None


def _parse_json_stream(text: str) -> list[Any]:
    """Values one after another, as several runs of kubectl write them. orjson reads only one."""
    decoder, documents, position = json.JSONDecoder(parse_constant=str), [], 0
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            document, position = decoder.raw_decode(text, space.end())
            documents.append(document)
        if _SURROGATE.search(text):
            json.dumps(documents, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        cut_short = error.msg.startswith("Unterminated") or not text[error.pos :].strip()
        problem = "the file seems to be cut short" if cut_short else error.msg
        raise InputError(f"is not valid JSON: {problem}", field=f"line {error.lineno}, column {error.colno}") from None
    except UnicodeEncodeError:
        raise InputError(r"holds an escape such as \ud800, which is only half of a character") from None
    except RecursionError:
        raise InputError("is nested deeper than the limit of about 1,000 levels") from None
    except ValueError:
        raise InputError("holds a number with thousands of digits") from None
    return documents


def _without_logs(text: str) -> str:
    """`kubectl cluster-info dump` prints container logs between its lists. Blank lines keep the numbering."""
    kept: list[str] = []
    position = 0
    while start := _LOG_START.search(text, position):
        closing = f"==== END logs for {start[1]} ===="
        end = text.find(closing, start.end())
        if end < 0:
            raise InputError(f"is cut short, in the logs for {start[1][:200]!r}")
        kept += text[position : start.start()], "\n" * text.count("\n", start.start(), end)
        position = end + len(closing)
    return "".join((*kept, text[position:])) if kept else text
