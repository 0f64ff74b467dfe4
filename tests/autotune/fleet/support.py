"""A station in this process, in place of Ray and the relay."""

import json
from concurrent.futures import ThreadPoolExecutor

from autotune.config.reader import read_config
from autotune.fleet.cluster import Kind
from autotune.fleet.station import Station
from compiler.ir.device import Device


class NearCluster:
    def __init__(self, station, gpus=1):
        self.station, self.gpus, self.notes, self.requests = station, gpus, [], []

    def install(self, monkeypatch):
        monkeypatch.setattr("autotune.api.cluster_address", lambda workers: "auto")
        monkeypatch.setattr("autotune.fleet.tuning.Cluster", lambda address: self)
        return self

    def kinds(self):
        facts, self.threads = self.station.describe(), ThreadPoolExecutor(32)
        return [Kind(Device.from_json(facts["device"]), facts["versions"], self.gpus, self.gpus * facts["depth"])]

    def call(self, device, method, **arguments):
        self.requests.append(text := json.dumps(arguments))
        return self.threads.submit(lambda: {"result": getattr(self.station, method)(**json.loads(text))})

    def close(self):
        if isinstance(self.station, Station):
            self.station._worker.close()
        self.threads.shutdown()


def entries(path):
    """Each device's kernel entries and graph entries."""
    return {
        device.name: [
            [entry for name in table.raw for entry in table.get(name)] for table in (each.kernels, each.graphs)
        ]
        for device, each in read_config(path).sections.items()
    }
