"""Shares requests out among a cluster's stations, and gives those of a station that dies to the others."""

from __future__ import annotations

import re
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from compiler.support.errors import summarize

PROTOCOL = 1
"""Raise it when a station and a driver of two releases would misunderstand each other."""
CONNECTED, READY = -1, -2
"""The numbers of the two messages that answer no request."""

_ATTEMPTS = 3  # A request that outlives none of its stations may be what kills them.
_REPLACEMENTS = 3  # For each GPU.
_START_SECONDS = 300.0
_STRAGGLER_SECONDS = 60.0
_REPLACEMENT_SECONDS = 120.0


class Host(Protocol):
    """What the dispatcher needs of a cluster: starting, calling and stopping actors."""

    def hire(self) -> Any:
        """Create a station's actor, which starts when a GPU is free."""

    def ask(self, actor: Any, method: str, arguments: dict[str, Any], then: Callable[[Any], None]) -> None:
        """Call an actor's method. `then` gets the result or an exception, on the dispatcher's thread."""

    def dismiss(self, actor: Any) -> None: ...

    def gpus(self) -> int:
        """The number of GPUs on the nodes that are alive."""


@dataclass(eq=False)
class _Station:
    actor: Any
    facts: dict[str, Any] = field(default_factory=dict)
    """Empty until it has started."""
    load: int = 0


class Dispatcher:
    def __init__(self, host: Host, template: int, say: Callable[..., None]) -> None:
        self._host, self._template, self._say = host, template, say
        self._stations: list[_Station] = []
        self._queue: deque[dict[str, Any]] = deque()
        self._refusals: Counter[str] = Counter()
        self._is_starting = True
        self._spare = 0
        self._deadline = time.monotonic()
        """Until when a station that has not started is waited for."""

    def start(self, free: int, total: int) -> None:
        if not total:
            self._refusals["it has no GPU. Start Ray on a machine that has one, or leave workers out"] += 1
        elif not free:
            self._refusals["other jobs hold all its GPUs. Try again when one is free"] += 1
        elif free < total:
            self._say(note=f"Other jobs hold {total - free} of the cluster's {total} GPUs.")
        self._spare, self._deadline = _REPLACEMENTS * free, time.monotonic() + _START_SECONDS
        for _ in range(free):
            self._hire()

    def submit(self, request: dict[str, Any]) -> None:
        self._queue.append({**request, "attempts": 0})

    def step(self) -> None:
        if self._is_starting and (all(each.facts for each in self._stations) or time.monotonic() > self._deadline):
            self._announce()
        for _ in range(len(self._queue)):
            request = self._queue.popleft()
            alike = [each for each in self._stations if each.facts.get("device") == request["device"]]
            if not alike and not self._expects_help():
                self._say(number=request["number"], lost=f"no worker with a {request['device']['name']} is left")
            elif idle := [each for each in alike if each.load < each.facts["depth"]]:
                self._send(min(idle, key=lambda each: each.load), request)
            else:
                self._queue.append(request)

    def stop(self) -> None:
        for station in self._stations:
            self._host.dismiss(station.actor)

    def _hire(self) -> None:
        station = _Station(self._host.hire())
        self._stations.append(station)
        self._host.ask(station.actor, "describe", {}, partial(self._on_started, station))

    def _on_started(self, station: _Station, facts: Any) -> None:
        if station not in self._stations:
            return
        if isinstance(facts, BaseException):
            refusal = f"a worker did not start ({reason_of(facts)}). Each node needs nbtune and a working GPU"
        elif (facts["protocol"], facts["template"]) != (PROTOCOL, self._template):
            refusal = f"a worker has another release of nbtune ({facts['versions']}). Install this one on each node"
        else:
            station.facts = facts
            if self._is_starting:
                self._deadline = min(self._deadline, time.monotonic() + _STRAGGLER_SECONDS)
            return
        self._refusals[refusal] += 1
        self._drop(station)

    def _announce(self) -> None:
        self._is_starting = False
        kinds: dict[str, dict[str, Any]] = {}
        for station in self._stations:
            if not (facts := station.facts):
                self._refusals["a worker did not start in time"] += 1
                continue
            first = {"device": facts["device"], "versions": facts["versions"], "gpus": 0, "depth": 0}
            kind = kinds.setdefault(f"{facts['device']['name']} {facts['device']['arch']}", first)
            facts["device"] = kind["device"]  # The config has one section for them, even if two differ in a detail.
            kind["gpus"] += 1
            kind["depth"] += facts["depth"]
        if not kinds:
            self._say(number=READY, lost=self._refusals.most_common(1)[0][0])
            return
        for refusal, count in self._refusals.most_common(3):
            self._say(note=f"{count} of the cluster's GPUs went unused: {refusal}.")
        self._say(number=READY, result=[kinds[name] for name in sorted(kinds)])

    def _send(self, station: _Station, request: dict[str, Any]) -> None:
        station.load += 1
        request["attempts"] += 1
        self._host.ask(
            station.actor, request["method"], request["arguments"], partial(self._on_answer, station, request)
        )

    def _on_answer(self, station: _Station, request: dict[str, Any], answer: Any) -> None:
        station.load -= 1
        if not isinstance(answer, BaseException):
            self._say(number=request["number"], result=answer)
            return
        if request["attempts"] < _ATTEMPTS:
            self._queue.appendleft(request)
        else:
            self._say(number=request["number"], lost=f"{_ATTEMPTS} workers died on one trial ({reason_of(answer)})")
        if station in self._stations:
            self._say(note=f"A worker with a {station.facts['device']['name']} died. Its trials were sent out again.")
            self._drop(station)
            if self._spare:
                self._spare, self._deadline = self._spare - 1, time.monotonic() + _REPLACEMENT_SECONDS
                self._hire()

    def _drop(self, station: _Station) -> None:
        self._stations.remove(station)
        self._host.dismiss(station.actor)

    def _expects_help(self) -> bool:
        """Whether a station is starting, on a GPU that still exists."""
        working = sum(bool(each.facts) for each in self._stations)
        return working < len(self._stations) and time.monotonic() < self._deadline and self._host.gpus() > working


def reason_of(error: BaseException) -> str:
    """A remote error's cause in one line, without the traceback that Ray puts before it."""
    if isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    causes = re.findall(r"^\w+Error: .+", str(error), re.MULTILINE)
    return (causes[-1][:200] if causes else summarize(error)).rstrip(".")
