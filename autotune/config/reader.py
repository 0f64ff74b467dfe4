"""Parse a tuned-config file, or raise an error that names what is wrong with it."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from autotune.config.entries import DeviceKey
from autotune.config.errors import ConfigError, ConfigNotFoundError, printable
from autotune.config.tables import TunedConfig, merge_extra

FORMAT = 1
MARKER = "nbtune_config"
"""The top-level field that holds the format number."""
MAX_BYTES = 64_000_000

_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7}|\|{7})", re.MULTILINE)
_TRUNCATED = "the file is truncated: it ends too soon. Restore it, or delete it and tune again."


class _FileError(Exception):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(f", line {line}: {cause}" if line else f": {cause}")


def read_config(path: Path) -> TunedConfig:
    return parse_config(_read_bytes(path), str(path))


def _read_bytes(path: Path) -> bytes:
    name = printable(path, 1000)
    try:
        with open(path, "rb") as file:
            # A pipe has no size to ask for, so the read is bounded too.
            if path.stat().st_size <= MAX_BYTES and len(data := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                return data
    except FileNotFoundError:
        raise ConfigNotFoundError(f"{name} does not exist. Check the path, or make the file with autotune.") from None
    except (OSError, ValueError) as error:
        if os.path.isdir(path):  # Windows calls it a matter of permission.
            raise ConfigError(f"{name} is a folder. Give the path of a file, such as net.tuned.json.") from None
        raise ConfigError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None
    raise ConfigError(f"{name} is too large for a tuned config: the limit is {MAX_BYTES // 10**6} MB. Check the path.")


def parse_config(data: bytes, name: str) -> TunedConfig:
    try:
        document = _parse(data)
        _check_repeats(document, data)
        return _build(document, data)
    except RecursionError:
        raise ConfigError(f"{printable(name, 1000)}: not a tuned config: nested too deep. Check the path.") from None
    except _FileError as error:
        raise ConfigError(f"{printable(name, 1000)}{error}") from None


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except UnicodeDecodeError as error:
        if error.reason in ("truncated data", "unexpected end of data"):
            raise _FileError(_TRUNCATED) from None
        cause = f"not a tuned config: this is not {error.encoding.upper()} text."
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _FileError(f"{cause} Check the path, or save the file as UTF-8.", line) from None
    except json.JSONDecodeError as error:
        if marker := _CONFLICT_MARKER.search(error.doc):
            cure = "Save each side as a file and join them with `nbtune config merge`."
            raise _FileError(f"git conflict markers. {cure}", error.doc.count("\n", 0, marker.start()) + 1) from None
        raise _FileError(_explain(error), error.lineno) from None
    except ValueError:
        raise _FileError("not a tuned config: a number has thousands of digits.", _line_of(r"\d{640}", data)) from None


def _check_repeats(document: Any, data: bytes) -> None:
    """Refuse a repeated field. JSON keeps only the last, so keeping both sides of a git conflict would lose entries."""
    devices = document.get("devices") if type(document) is dict else None
    if type(devices) is not list:
        return

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
        names = [name for name, _ in pairs]
        for name in ("name", "kernels", "graphs", "devices"):
            if names.count(name) > 1:
                cause = f'an object has "{name}" twice. After a git conflict, use `nbtune config merge`.'
                raise _FileError(cause, _line_of(f'"{name}"', data))

    # A hook doubles the time to parse, so it runs only when a count is off.
    kept = Counter(name for holder in (document, *devices) if type(holder) is dict for name in holder)
    if any(data.count(f'"{name}"'.encode()) != kept[name] for name in ("kernels", "graphs", "devices")):
        json.loads(data, object_pairs_hook=refuse_repeats)


def _explain(error: json.JSONDecodeError) -> str:
    text = error.doc
    if not text.strip():
        return "the file is empty. Restore it, or delete it and tune again."
    if text.startswith("version https://git-lfs"):
        return "this is a Git LFS pointer, not the config. Run `git lfs pull`."
    rest = text[error.pos :].rstrip()
    if rest.startswith(("\ufeff", "\x1a", "\0")) and MARKER in text:
        return f"an invisible character (U+{ord(rest[0]):04X}) at column {error.colno}. Remove it, or restore the file."
    if rest.startswith(("//", "/*", "#", "```")) and MARKER in text:
        return "JSON allows no comments or code fences. Remove this one."
    if not text.lstrip().startswith("{"):
        return "not a tuned config: this is not a JSON object. Check the path."
    if "trailing comma" in error.msg or (rest.startswith(("]", "}")) and text[: error.pos].rstrip().endswith(",")):
        return "JSON allows no comma before a closing bracket. Remove it."
    cut_in_token = re.fullmatch(r'"?[^\n"\]}]*', rest) or (error.msg.startswith("Unterminated") and "\n" not in rest)
    if cut_in_token and error.msg != "Extra data":
        return _TRUNCATED
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"not valid JSON at column {error.colno} ({cause}). Correct it or restore the file."


def _build(document: Any, data: bytes) -> TunedConfig:
    if type(document) is not dict or MARKER not in document:
        raise _FileError(f'not a tuned config: it has no "{MARKER}" field. Check the path.', 1)
    number = document.pop(MARKER)
    if type(number) not in (int, float) or number != FORMAT:
        line, shown = _line_of(f'"{MARKER}"', data), printable(repr(number), 20)
        if type(number) is int and number > FORMAT:
            raise _FileError(f"format {shown} is newer than this nbtune reads ({FORMAT}). Upgrade nbtune.", line)
        raise _FileError(f"not a tuned config: {shown} is not a format number, which is a bare {FORMAT}.", line)
    devices = document.pop("devices", None)
    if type(devices) is not list:
        raise _FileError('"devices" should be a list. Restore the file.', _line_of('"devices"', data))
    config = TunedConfig(extra=document)
    for position, device in enumerate(devices):
        fields = device if type(device) is dict else {}
        name, arch = fields.pop("name", None), fields.pop("arch", None)
        kernels, graphs = fields.pop("kernels", []), fields.pop("graphs", [])
        if [type(name), type(arch), type(kernels), type(graphs)] != [str, str, list, list]:
            cause = f'device {position + 1} needs "name" and "arch" as text, and "kernels" and "graphs" as lists.'
            raise _FileError(f"{cause} Correct it or restore the file.")
        section = config.section(DeviceKey(name, arch))
        section.kernels.extend(kernels)
        section.graphs.extend(graphs)
        merge_extra(section.extra, fields)
    return config


def _line_of(pattern: str, data: bytes) -> int | None:
    """The line of the first match. None in a UTF-16 file, where an ASCII pattern does not match."""
    found = re.search(pattern.encode(), data)
    return data.count(b"\n", 0, found.start()) + 1 if found else None
