import itertools
import json
import random
from dataclasses import replace

import pytest

from autotune.config import DeviceKey, KernelEntry, Pick, Timing
from autotune.config.codec import GRAPH_FIELDS, KERNEL_FIELDS, decode_graph, decode_kernel, encode
from autotune.config.errors import EntryError
from autotune.config.reader import parse_config, read_config
from autotune.config.tables import TunedConfig
from autotune.config.writer import render
from compiler.kernels.candidate import Candidate, StoredFormats
from tests.autotune.config.samples import (
    GPU,
    GRAPH,
    MATMUL,
    SAMPLE,
    SCHEMA,
    graph,
    graphs_in,
    kernel,
    kernels_in,
    save,
    tiled,
)

ODD_VALUES = [None, True, -1, 0, 1, 2.0, 1.5, 10**30, "", "4", "a b=1.5", [], ["x"], [1], {}, {"a": "x"}, {"a": 1}]


@pytest.fixture
def validator():
    jsonschema = pytest.importorskip("jsonschema")
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    return jsonschema.Draft202012Validator(SCHEMA)


def merged(*texts):
    whole = TunedConfig()
    for text in texts:
        whole.absorb(parse_config(text.encode(), "test"))
    return render(whole)


def test_format_1_opens_with_its_meaning():
    matmul, newer, older = kernels_in(SAMPLE)
    assert matmul == KernelEntry(
        signature=MATMUL,
        version=1,
        label="linear + relu",
        family="matmul-c41d9e07",
        dtype="float16",
        sizes={"m": 3136, "n": 64, "k": 576},
        best=(Timing(7.25, tiled(64)), Timing(7.5, tiled(128, 8)), Timing(11.0, Candidate("library"))),
        tried=frozenset({tiled(32), tiled(64), tiled(128, 8), Candidate("library")}),
        finished=True,
        spent_s=3.5,
        budget_s=60,
        tuned_with="nbtune 0.1.0, torch 2.11.0, triton 3.6.0",
    )
    assert (newer.version, older.version) == (2, 1)
    [on_gpu], [on_cpu] = graphs_in(SAMPLE), graphs_in(SAMPLE, DeviceKey("CPU x86_64", "cpu"))
    assert (on_gpu.key, on_gpu.time_us, on_gpu.tried) == (GRAPH, 21.5, {"0a1b2c3d4e5f", "99aa00bb11cc"})
    assert on_gpu.picks[MATMUL] == Pick(tiled(128, 8), 1)
    assert (on_cpu.disabled, on_cpu.eager_faster, on_cpu.finished) == ({"channels_last"}, True, False)


def test_writing_the_samples_entries_gives_the_sample():
    config = TunedConfig()
    for device, section in read_config(SAMPLE).sections.items():
        for entry in (*section.kernels.entries(), *section.graphs.entries()):
            config.add(device, entry)
    assert render(config) == SAMPLE.read_text()


def test_a_new_kernel_adds_one_line(tmp_path):
    path = tmp_path / "net.json"
    path.write_text(SAMPLE.read_text())
    before, after = SAMPLE.read_text().splitlines(), save(path, kernel()).read_text().splitlines()
    assert len(after) == len(before) + 1
    assert set(before) < set(after)


def test_the_schema_describes_every_field(validator):
    narrow = graph(formats=StoredFormats("int8", 0.05, ("int8 weights", "")))
    validator.validate(json.loads(SAMPLE.read_text()))
    assert set(SCHEMA["$defs"]["kernel"]["properties"]) == set(KERNEL_FIELDS) == set(encode(kernel()))
    assert set(SCHEMA["$defs"]["graph"]["properties"]) == set(GRAPH_FIELDS) == set(encode(narrow))
    validator.validate({"nbtune_config": 1, "devices": [{"name": "x", "arch": "cpu", "graphs": [encode(narrow)]}]})
    assert decode_graph(encode(narrow)).formats == narrow.formats


@pytest.mark.parametrize(("table", "decode"), [("kernels", decode_kernel), ("graphs", decode_graph)])
def test_the_schema_and_the_reader_agree(validator, table, decode):
    good = json.loads(SAMPLE.read_text())["devices"][1][table][0]
    without_one = [{key: value for key, value in good.items() if key != name} for name in good]
    for raw in [*without_one, *(good | {name: value} for name in good for value in ODD_VALUES)]:
        try:
            accepted = bool(decode(raw))
        except EntryError:
            accepted = False
        document = {"nbtune_config": 1, "devices": [{"name": "x", "arch": "cpu", table: [raw]}]}
        assert validator.is_valid(document) == accepted, raw


@pytest.mark.parametrize(
    "text",
    ["tiled warps=4.0", "tiled warps=True", "tiled warps=1 warps=2", "a\nb", "tiled\n", "../x", "a b=\u0664", ""],
)
def test_a_candidate_is_only_names_and_whole_numbers(text):
    with pytest.raises(EntryError, match="candidate"):
        decode_kernel(encode(kernel()) | {"best_us": {text: 1.0}})


def test_a_merge_keeps_the_faster_and_pools_the_effort():
    config = TunedConfig()
    config.add(GPU, kernel(times={16: 9.0, 32: 8.0, 64: 7.0}, finished=True, spent_s=4))
    config.add(GPU, kernel(times={64: 7.5, 128: 6.0, 256: 8.5}, spent_s=1))
    config.add(GPU, graph(90, picks={"a": Pick(tiled(16), 1)}, budget_s=10, tried=frozenset("x")))
    config.add(GPU, graph(95, picks={"b": Pick(tiled(32), 1)}, budget_s=60, tried=frozenset("y"), eager_faster=True))
    [pooled], [faster] = config.sections[GPU].kernels.entries(), config.sections[GPU].graphs.entries()
    assert pooled.best == ((6.0, tiled(128)), (7.0, tiled(64)), (8.0, tiled(32)), (8.5, tiled(256)))
    assert (len(pooled.tried), pooled.finished, pooled.spent_s) == (5, True, 4)
    assert faster == graph(90, picks={"a": Pick(tiled(16), 1)}, budget_s=60, tried=frozenset("xy"))


def random_config(rng):
    config = TunedConfig(extra={"note": rng.choice("ab")})
    for _ in range(6):
        device = rng.choice([GPU, DeviceKey("Other", "sm80")])
        shared = {"label": rng.choice("ab"), "finished": rng.random() < 0.5, "budget_s": rng.randint(1, 3)}
        # Few distinct times, because ties are where order could leak in.
        times = {block: float(rng.randint(1, 2)) for block in rng.sample([8, 16, 32, 64, 128, 256], 3)}
        entry = kernel(rng.choice("xy"), times, version=rng.randint(1, 2), extra={"new": rng.randint(1, 2)}, **shared)
        config.add(device, replace(entry, best=()) if rng.random() < 0.2 else entry)
        config.add(device, graph(rng.randint(1, 2), disabled=frozenset(rng.sample("abc", 1)), **shared))
    config.section(GPU).kernels.extend([rng.choice([7, {"signature": "x"}, {"signature": "z", "version": "?"}])])
    return render(config)


@pytest.mark.parametrize("seed", range(12))
def test_neither_order_nor_grouping_nor_repeats_change_a_merge(seed):
    rng = random.Random(seed)
    texts = [random_config(rng) for _ in range(3)]
    expected = merged(*texts)
    for first, second, third in itertools.permutations(texts):
        assert merged(first, second, third) == merged(merged(first, second), third) == expected
    assert merged(expected, *texts) == expected


def test_the_documented_example_is_valid(validator):
    page = (SAMPLE.parents[3] / "docs" / "config-file.md").read_text()
    text = page.partition("```json")[2].partition("```")[0]
    validator.validate(json.loads(text))
    assert parse_config(text.encode(), "docs").sections[GPU].kernels.get(MATMUL)[0].time_us == 7.25
