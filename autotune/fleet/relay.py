"""The child process that holds Ray's connection. Requests and answers are lines of JSON on its standard streams."""

from __future__ import annotations

import json
import os
import pkgutil
import queue
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from autotune.fleet.dispatch import CONNECTED, Dispatcher, reason_of

_MOST_CALLS = 64  # At once in one actor.
_STALE_SECONDS = 2.0
_PARTING_SECONDS = 4.0
_TICK_SECONDS = 0.5
_PULSE_SECONDS = 2.0
_SILENCE_SECONDS = 45.0


def serve(address: str, station: str, template: int) -> None:
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # Ray prints.
    events: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def say(**message: Any) -> None:
        print(json.dumps(message), file=channel, flush=True)

    def listen() -> None:
        with os.fdopen(os.dup(0), "rb") as lines:
            for line in lines:
                events.put(partial(dispatcher.submit, json.loads(line)))
        events.put(None)
        time.sleep(_PARTING_SECONDS)
        os._exit(1)  # The user's process is gone, and Ray may be retrying for ever.

    def hire() -> Any:
        return actor_class.remote()

    dispatcher = Dispatcher(_Ray(hire, events.put), template, say)
    threading.Thread(target=listen, daemon=True).start()
    try:
        actor_class = ray.remote(num_gpus=1, num_cpus=0, max_concurrency=_MOST_CALLS)(pkgutil.resolve_name(station))
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except Exception as error:
        say(number=CONNECTED, lost=reason_of(error))
        os._exit(1)
    say(number=CONNECTED)
    threading.Thread(target=_end_with_the_head, daemon=True).start()
    dispatcher.start(*_count_gpus())
    while True:
        try:
            if (event := events.get(timeout=_TICK_SECONDS)) is None:
                break
            event()
        except queue.Empty:
            pass
        dispatcher.step()
    dispatcher.stop()
    ray.shutdown()
    sys.stderr.flush()
    os._exit(0)


class _Ray:
    """The `dispatch.Host` for Ray."""

    def __init__(self, hire: Callable[[], Any], later: Callable[[Callable[[], None]], None]) -> None:
        self.hire, self._later = hire, later

    def ask(self, actor: Any, method: str, arguments: dict[str, Any], then: Callable[[Any], None]) -> None:
        try:
            answer = getattr(actor, method).remote(**arguments).future()
        except Exception as error:
            self._later(partial(then, error))
        else:
            answer.add_done_callback(lambda done: self._later(partial(then, done.exception() or done.result())))

    def dismiss(self, actor: Any) -> None:
        ray.kill(actor)

    def gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))


def _end_with_the_head() -> None:
    """Exit when the cluster's head stops answering. Ray Client would wait for ever."""

    def give_up() -> None:
        print("its head stopped answering", file=sys.stderr, flush=True)
        os._exit(1)

    while True:
        time.sleep(_PULSE_SECONDS)
        deadline = threading.Timer(_SILENCE_SECONDS, give_up)
        deadline.start()
        try:
            ray.cluster_resources()
        except Exception:
            give_up()
        deadline.cancel()


def _count_gpus() -> tuple[int, int]:
    """The free GPUs and all GPUs. Waits briefly, since Ray is slow to see that the last search released its own."""
    total, deadline = int(ray.cluster_resources().get("GPU", 0)), time.monotonic() + _STALE_SECONDS
    while (free := int(ray.available_resources().get("GPU", 0))) < total and time.monotonic() < deadline:
        time.sleep(0.1)
    return free, total
