"""Who gets which request, and what happens when stations fail, on a pretend cluster."""

import pytest

from autotune.fleet.dispatch import PROTOCOL, READY, Dispatcher
from benchmarks.recorded_station import H100
from tests.autotune.fleet.stations import A100


class Host:
    def __init__(self, free, total=None):
        self.alive, self.asked, self.said, self.hired = free, [], [], 0
        self.dispatcher = Dispatcher(self, 1, lambda **message: self.said.append(message))
        self.dispatcher.start(free, free if total is None else total)
        self.dispatcher.step()

    def hire(self):
        self.hired += 1
        return self.hired - 1

    def ask(self, actor, method, arguments, then):
        self.asked.append((actor, arguments, then))

    def dismiss(self, actor):
        pass

    def gpus(self):
        return self.alive

    def answer(self, actor, answer):
        call = next(call for call in self.asked if call[0] == actor)
        self.asked.remove(call)
        call[2](answer)
        self.dispatcher.step()

    def started(self, actor, device=H100, **changes):
        facts = {"protocol": PROTOCOL, "template": 1, "versions": "nbtune 9", "device": dict(device), "depth": 2}
        self.answer(actor, facts | changes)

    def submit(self, number, device=H100):
        self.dispatcher.submit({"number": number, "device": device, "method": "m", "arguments": number})
        self.dispatcher.step()

    def message(self, number):
        return next((message for message in self.said if message.get("number") == number), None)

    @property
    def notes(self):
        return " ".join(message.get("note", "") for message in self.said)


def test_a_request_goes_to_the_least_busy_station_of_its_kind():
    host = Host(3)
    for actor, device in enumerate([H100, A100, H100]):
        assert host.message(READY) is None
        host.started(actor, device)
    assert [(kind["gpus"], kind["depth"]) for kind in host.message(READY)["result"]] == [(1, 2), (2, 4)]
    for number in range(5):
        host.submit(number)
    host.submit(5, A100)
    assert [call[:2] for call in host.asked] == [(0, 0), (2, 1), (0, 2), (2, 3), (1, 5)]
    host.answer(2, "done")
    assert host.message(1)["result"] == "done" and host.asked[-1][:2] == (2, 4)


def test_the_last_station_is_replaced_unless_its_gpu_is_gone():
    host = Host(1)
    host.started(0)
    host.submit(0)
    host.answer(0, OSError("killed"))
    host.started(1)
    host.answer(1, "done")
    assert host.message(0)["result"] == "done"
    host.submit(1)
    host.alive = 0
    host.answer(1, OSError("the node died"))
    assert host.message(1)["lost"] == f"no worker with a {H100['name']} is left"


def test_a_request_that_kills_stations_is_given_up():
    host = Host(1)
    host.started(0)
    host.submit(0)
    for actor in range(3):
        host.answer(actor, MemoryError())
        host.started(actor + 1)
    assert "3 workers died on one trial" in host.message(0)["lost"] and not host.asked


def test_stations_that_cannot_serve_are_named_and_the_rest_go_on():
    host = Host(3, total=4)
    host.answer(0, RuntimeError("The actor died.\nTraceback:\nModuleNotFoundError: No module named 'autotune'"))
    host.started(1, template=2)
    host.started(2)
    assert [kind["gpus"] for kind in host.message(READY)["result"]] == [1]
    for words in ("hold 1 of the cluster's 4", "No module named 'autotune'", "another release of nbtune (nbtune 9)"):
        assert words in host.notes


@pytest.mark.parametrize(("total", "cause"), [(0, "it has no GPU"), (2, "other jobs hold all its GPUs")])
def test_a_cluster_with_no_gpu_to_give(total, cause):
    assert cause in Host(0, total).message(READY)["lost"]
