"""Made-up entries. format-1.tuned.json stands for users' files: never edit it, add a sample for a new format."""

import json
from importlib.resources import files
from pathlib import Path

from autotune.config import ConfigStore, DeviceKey, GraphEntry, KernelEntry, Timing
from autotune.config.reader import read_config
from compiler.kernels.candidate import Candidate

SAMPLE = Path(__file__).with_name("format-1.tuned.json")
SCHEMA = json.loads(files("autotune.config").joinpath("schema.json").read_text())
GPU = DeviceKey("Example GPU", "sm90")
MATMUL = "matmul-3fa8c1d07e52"
GRAPH = "5f0c2a91-7be04d1c9a33"


def tiled(block_m, warps=4):
    return Candidate.of("tiled", block_m=block_m, warps=warps)


def kernel(signature="matmul-000000000001", times=None, **fields):
    best = tuple(sorted(Timing(time, tiled(block)) for block, time in (times or {64: 5.0}).items()))
    usual = {"version": 1, "family": "matmul-00000001", "dtype": "float16", "sizes": {"m": 64}}
    return KernelEntry(signature=signature, best=best, tried=frozenset(t.candidate for t in best), **usual | fields)


def graph(time_us=100.0, **fields):
    return GraphEntry(**{"key": GRAPH, "time_us": time_us} | fields)


def save(path, *entries, device=GPU):
    store = ConfigStore.open(path)
    for entry in entries:
        store.record(device, entry)
    store.save()
    return path


def kernels_in(path, device=GPU):
    return list(read_config(path).sections[device].kernels.entries())


def graphs_in(path, device=GPU):
    return list(read_config(path).sections[device].graphs.entries())


def mutate_values(rng):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    document = json.loads(SAMPLE.read_bytes())
    for holder, key in rng.sample(list(places(document)), rng.randint(1, 3)):
        numbers = [-1, 0, 0.5, 10**400, float("nan"), float("inf")]
        holder[key] = rng.choice([None, True, *numbers, "", "\x1b[2J\ud800", "aten", [], [[]], {}, {"a": {}}])
    return json.dumps(document).encode()
