"""One call's events as a trace for Perfetto, with tracks for its lines and modules in place of our markers."""

from __future__ import annotations

import itertools
import json
import linecache
import re
import zlib
from collections.abc import Callable, Iterator, Sequence

from autotune.profiling.places import Place
from autotune.profiling.source_text import TextOf, line_of
from autotune.profiling.trace import MARKER, Event, Marker, TracedCall
from compiler.support.redaction import redacted
from compiler.support.source_files import short_name

_PROCESS = 1 << 30  # Past any real process's or device's number.


def packed_trace(
    events: Sequence[Event], markers: Sequence[Marker], call: TracedCall, text_of: TextOf = linecache.getlines
) -> bytes:
    """The trace as compressed JSON, since a notebook keeps every result that it has shown."""
    kept = [{"ph": "M", "name": "process_name", "pid": _PROCESS, "tid": 0, "args": {"name": "nbtune"}}]
    for event in events:
        if event["ph"] != "M" and not call.start <= event["ts"] <= call.end:
            continue
        if event["ph"] == "M":
            kept.append(_anonymous(event))
        elif not event["name"].startswith(MARKER):
            kept.append(event)
        elif label := markers[int(event["name"].removeprefix(MARKER))].label:
            kept.append(event | {"name": label})
    kept += _track(1, "Lines", call, lambda place: _line_names(place, text_of))
    kept += _track(2, "Modules", call, lambda place: place.module)
    return zlib.compress(json.dumps({"traceEvents": list(map(_pathless, kept)), "displayTimeUnit": "ms"}).encode(), 1)


def _pathless(event: Event) -> Event:
    """Few events of the many have a slash, and looking for one is far quicker than copying them all."""
    text = repr(event)
    return redacted(event) if "/" in text or "\\" in text else event


def _anonymous(metadata: Event) -> Event:
    """Torch names the process and its threads after the program, which may be the user's script."""
    if metadata["name"] == "process_name":
        return metadata | {"args": {"name": "python"}}
    if metadata["name"] == "thread_name":
        return metadata | {"args": {"name": re.sub(r" \(.*", "", metadata["args"]["name"])}}
    return metadata


def _line_names(place: Place, text_of: TextOf) -> list[str]:
    return [f"{short_name(line.file)}:{line.number} {line_of(text_of, *line)}" for line in place.lines]


def _track(number: int, title: str, call: TracedCall, names: Callable[[Place], Sequence[str]]) -> Iterator[Event]:
    track = {"pid": _PROCESS, "tid": number}
    yield track | {"ph": "M", "name": "thread_name", "args": {"name": title}}
    moves = [(next(group).start, names(place)) for place, group in itertools.groupby(call.stretches, lambda s: s.place)]
    running: list[str] = []
    for time, stack in [*moves, (call.end, ())]:
        while running != list(stack[: len(running)]):
            yield track | {"ph": "E", "name": running.pop(), "ts": time}
        for name in stack[len(running) :]:
            running.append(name)
            yield track | {"ph": "B", "name": name, "ts": time}
