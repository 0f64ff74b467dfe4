"""Read a tuned-config file however an editor saved it, in bounded time and memory."""

from __future__ import annotations

import codecs
import contextlib
import gc
import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from autotune.config.entries import DeviceKey
from autotune.config.errors import ConfigError, ConfigNotFoundError, printable
from autotune.config.tables import TunedConfig, merge_extra

FORMAT = 1
MARKER = "nbtune_config"
"""The top-level field that holds the format number."""
MAX_BYTES = 64_000_000
MAX_DEPTH = 32

_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7}|\|{7})", re.MULTILINE)
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}\n')
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], dtype=np.int8)
_CHUNK = 1 << 18


class _FileError(Exception):
    def __init__(self, cause: str, line: int = 1) -> None:
        super().__init__(f"line {line}: {cause}")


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
    # The collector would walk a large file's million new objects over and over, and find no garbage.
    collecting = gc.isenabled()
    gc.disable()
    try:
        text = _decode(data)
        del data  # Fresh memory is a good part of the time that a large file takes.
        _check_depth(text)
        document = _parse(text)
        _check_repeats(document, text)
        return _build(document, text)
    except _FileError as error:
        raise ConfigError(f"{printable(name, 1000)}, {error}") from None
    finally:
        if collecting:
            gc.enable()


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        # Not final: a file cut inside a character is then reported as cut short.
        text = codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = f"not a tuned config: this is not {encoding.removesuffix('-sig').upper()} text."
        raise _FileError(f"{cause} Check the path, or save the file as UTF-8.", line) from None
    if "\r" in text and "\n" not in text:
        text = text.replace("\r", "\n")
    return text.lstrip("\ufeff").rstrip("\x1a\0")


def _check_depth(text: str) -> None:
    """Before parsing, because the parser recurses and its own limit depends on the process."""
    if "\\" in text:
        text = text.replace("\\\\", "").replace('\\"', "")
    depth, in_string = 0, False
    for start in range(0, len(text), _CHUNK):
        structure = text[start : start + _CHUNK].encode().translate(None, _NOT_STRUCTURE) + b" "  # Never empty.
        chunk = np.frombuffer(structure, dtype=np.uint8)
        quoted = np.logical_xor.accumulate(chunk == ord('"')) ^ in_string
        depths = np.cumsum(_DEPTH_STEPS.take(chunk) * ~quoted, dtype=np.int32) + depth
        if depths.max() > MAX_DEPTH:
            line = text.count("\n", 0, start) + structure.count(b"\n", 0, int(np.argmax(depths > MAX_DEPTH))) + 1
            # Conflict markers or a lost quote can leave brackets open too, and are the likelier cause.
            _check_conflicts(text[: 4 * _CHUNK])
            raise _FileError(f"not a tuned config: nested too deep (over {MAX_DEPTH} levels). Check the path.", line)
        depth, in_string = int(depths[-1]), bool(quoted[-1])


def _check_conflicts(text: str) -> None:
    if marker := _CONFLICT_MARKER.search(text):
        cure = "Save each side as a file and join them with `nbtune config merge`."
        raise _FileError(f"git conflict markers. {cure}", text.count("\n", 0, marker.start()) + 1)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        _check_conflicts(text)
        raise _FileError(_explain(error, text), error.lineno) from None
    except ValueError:
        raise _FileError("not a tuned config: a number has thousands of digits.", _line_of(r"\d{640}", text)) from None


def _check_repeats(document: Any, text: str) -> None:
    """JSON keeps only the last of a repeated field, so a git conflict settled by keeping both sides loses entries."""
    devices = document.get("devices") if type(document) is dict else None
    if type(devices) is not list:
        return

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
        names = [name for name, _ in pairs]
        for name in ("name", "kernels", "graphs", "devices"):
            if names.count(name) > 1:
                cause = f'an object has "{name}" twice. After a git conflict, use `nbtune config merge`.'
                raise _FileError(cause, _line_of(f'"{name}"', text))

    # A hook doubles the time to parse, so it runs only when a count is off.
    kept = Counter(name for holder in (document, *devices) if type(holder) is dict for name in holder)
    if any(text.count(f'"{name}"') > kept[name] for name in ("kernels", "graphs", "devices")):
        json.loads(text, object_pairs_hook=refuse_repeats)


def _explain(error: json.JSONDecodeError, text: str) -> str:
    if not text.strip():
        return "the file is empty. Restore it, or delete it and tune again."
    if text.startswith("version https://git-lfs"):
        return "this is a Git LFS pointer, not the config. Run `git lfs pull`."
    rest = text[error.pos :].rstrip()
    if rest.startswith(("//", "/*", "#", "```")) and MARKER in text:
        return "JSON allows no comments or code fences. Remove this one."
    if not text.lstrip().startswith("{"):
        return "not a tuned config: this is not a JSON object. Check the path."
    if "trailing comma" in error.msg or (rest.startswith(("]", "}")) and text[: error.pos].rstrip().endswith(",")):
        return "JSON allows no comma before a closing bracket. Remove it."
    cut_in_token = re.fullmatch(r'"?[^\n"\]}]*', rest) or (error.msg.startswith("Unterminated") and "\n" not in rest)
    if cut_in_token and error.msg != "Extra data":
        return "the file is truncated: it ends too soon. Restore it, or delete it and tune again."
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"not valid JSON at column {error.colno} ({cause}). Correct it or restore the file."


def _build(document: Any, text: str) -> TunedConfig:
    if type(document) is not dict or MARKER not in document:
        raise _FileError(f'not a tuned config: it has no "{MARKER}" field. Check the path.')
    number = document.pop(MARKER)
    if type(number) not in (int, float) or number != FORMAT:
        line, shown = _line_of(f'"{MARKER}"', text), printable(repr(number), 20)
        if type(number) is int and number > FORMAT:
            raise _FileError(f"format {shown} is newer than this nbtune reads ({FORMAT}). Upgrade nbtune.", line)
        raise _FileError(f"not a tuned config: {shown} is not a format number, which is a bare {FORMAT}.", line)
    devices = document.pop("devices", None)
    if type(devices) is not list:
        raise _FileError('"devices" should be a list. Restore the file.', _line_of('"devices"', text))
    config = TunedConfig(extra=document)
    for position, device in enumerate(devices):
        fields = device if type(device) is dict else {}
        name, arch = fields.pop("name", None), fields.pop("arch", None)
        kernels, graphs = fields.pop("kernels", []), fields.pop("graphs", [])
        if [type(name), type(arch), type(kernels), type(graphs)] != [str, str, list, list]:
            cause = f'device {position + 1} needs "name" and "arch" as text, and "kernels" and "graphs" as lists.'
            raise _FileError(f"{cause} Correct it or restore the file.", _line_of_device(position, text))
        section = config.section(DeviceKey(name, arch))
        section.kernels.extend(kernels)
        section.graphs.extend(graphs)
        merge_extra(section.extra, fields)
    return config


def _line_of_device(position: int, text: str) -> int:
    opening = re.search(r'"devices"\s*:\s*\[\s*', text)
    at, decoder, separator = opening.end() if opening else 0, json.JSONDecoder(), re.compile(r"[^\s,]|$")
    with contextlib.suppress(ValueError):
        for _ in range(position):
            following = separator.search(text, decoder.raw_decode(text, at)[1])
            at = following.start() if following else at
    return text.count("\n", 0, at) + 1


def _line_of(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    return text.count("\n", 0, found.start()) + 1 if found else 1
