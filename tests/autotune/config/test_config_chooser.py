"""The chooser's rules, on made-up kernels whose only limit is block_m <= 128."""

import random
import time
import warnings
from dataclasses import dataclass, field, replace

import pytest

from autotune.config import ConfigStore, ConfigWarning, DeviceKey, KernelEntry, Pick, StoredChooser
from autotune.config.codec import encode
from autotune.config.errors import ConfigError
from autotune.config.reader import parse_config
from autotune.config.tables import TunedConfig
from compiler.ir.device import Device
from compiler.kernels import registry
from tests.autotune.config.samples import GPU, GRAPH, MATMUL, graph, mutate_values, tiled

pytestmark = pytest.mark.filterwarnings("error::autotune.config.ConfigWarning")

HERE = Device(*GPU, 132, 232_448)
CPU = Device("CPU x86_64", "cpu", 1, 0)
SIBLING, AMPERE, TURING, AMD = (DeviceKey("Other", arch) for arch in ("sm90", "sm80", "sm75", "gfx942"))
OTHER_SHAPE = GRAPH[:-1] + "0"


@dataclass(frozen=True)
class Spec:
    signature: str = MATMUL
    sizes: dict = field(default_factory=lambda: {"m": 3136, "n": 64, "k": 576})
    kind: str = "matmul"
    family: str = "matmul-c41d9e07"
    dtype: str = "float16"
    version: int = 1
    label: str = ""


SPEC = Spec()


def resized(**sizes):
    return Spec(f"matmul-{sizes}", SPEC.sizes | sizes)


def entry(spec, *blocks, **fields):
    return KernelEntry.of(spec, {tiled(block): 1.0 + place for place, block in enumerate(blocks)}, **fields)


@pytest.fixture(autouse=True)
def made_up_kernels(monkeypatch):
    feasible = {tiled(block, warps) for block in (16, 32, 64, 128) for warps in (4, 8)}
    monkeypatch.setattr(registry, "objection", lambda spec, candidate, _: None if candidate in feasible else "too big")
    monkeypatch.setattr(registry, "spaces", lambda _, device: {"aten": {}} | ({"tiled": {}} if device.is_gpu else {}))


@pytest.fixture
def chooser(tmp_path):
    return StoredChooser(ConfigStore.open(tmp_path / "net.json"))


def choose(chooser, *stored, device=HERE):
    for item in stored:
        chooser.store.record(*item if isinstance(item, tuple) else (device, item))
    choices = chooser(GRAPH, device)
    return choices.disabled, choices.pick(SPEC), chooser.match_of([GRAPH])


def test_an_empty_file_gives_defaults(chooser):
    assert chooser.match_of([GRAPH]) == "none"
    assert choose(chooser) == (set(), None, "none")


def test_the_graphs_pick_comes_before_the_signatures_best(chooser):
    tuned = graph(disabled=frozenset({"epilogue"}), picks={MATMUL: Pick(tiled(32), 1)})
    assert choose(chooser, tuned, entry(SPEC, 64)) == ({"epilogue"}, tiled(32), "exact")


def test_another_models_kernels_are_a_partial_match(chooser):
    assert choose(chooser, entry(SPEC, 64), (SIBLING, entry(SPEC, 32))) == (set(), tiled(64), "partial")


def test_other_library_versions_keep_the_tuning(chooser):
    tuned = graph(picks={MATMUL: Pick(tiled(32), 1)}, tuned_with="torch 1.0")
    assert choose(chooser, tuned) == (set(), tiled(32), "exact")


def test_a_pick_for_another_template_is_not_exact(chooser):
    assert choose(chooser, graph(picks={MATMUL: Pick(tiled(32), 0)})) == (set(), None, "partial")


def test_another_plan_than_the_tuned_one_is_not_exact(chooser):
    picks = {MATMUL: Pick(tiled(32), 1), "pointwise-fused": Pick(tiled(32), 1)}
    assert choose(chooser, graph(picks=picks)) == (set(), tiled(32), "partial")


def test_an_infeasible_pick_is_skipped_with_a_warning(chooser):
    with pytest.warns(ConfigWarning, match=f"net.json: skipped 'tiled block_m=999 warps=4' for {MATMUL}: too big"):
        result = choose(chooser, graph(picks={MATMUL: Pick(tiled(999), 1)}), entry(SPEC, 64))
    assert result == (set(), tiled(64), "partial")


def test_an_unknown_option_is_skipped_with_a_warning(chooser):
    with pytest.warns(ConfigWarning, match="unknown options.*warp_drive"):
        result = choose(chooser, graph(disabled=frozenset({"epilogue", "warp_drive"})))
    assert result == ({"epilogue"}, None, "partial")


def test_a_malformed_entry_is_skipped_with_a_warning(chooser):
    chooser.store.config.section(GPU).kernels.extend([encode(entry(SPEC, 64)) | {"best_us": {"a; b": 1}}])
    with pytest.warns(ConfigWarning, match=f"skipped {MATMUL}: a candidate is 'a; b'"):
        assert choose(chooser) == (set(), None, "none")


def test_a_search_resumes_only_from_a_usable_winner(chooser):
    chooser.store.record(HERE, entry(SPEC, 64, tried=[tiled(16)], finished=True))
    assert chooser.kernel(SPEC, HERE) == entry(SPEC, 64, tried=[tiled(16)], finished=True)
    assert chooser.kernel(replace(SPEC, version=2), HERE) is None
    chooser.store.record(HERE, entry(SPEC, 999, 64, tried=[tiled(16)], finished=True))
    with pytest.warns(ConfigWarning):
        resumed = chooser.kernel(SPEC, HERE)
    assert (resumed.best, resumed.tried, resumed.finished) == (((2.0, tiled(64)),), {tiled(64)}, False)


@pytest.mark.parametrize(
    ("device", "spec", "match"),
    [
        (GPU, resized(m=6272), "partial"),
        (GPU, resized(m=6272, n=32), "partial"),
        (GPU, replace(SPEC, version=0), "partial"),
        (SIBLING, resized(m=1568), "other_device"),
        (AMPERE, SPEC, "other_device"),
        (GPU, resized(m=12544), "none"),
        (GPU, replace(SPEC, version=2), "none"),
        (GPU, replace(resized(), dtype="float32"), "none"),
        (GPU, replace(resized(), family="matmul-00000000"), "none"),
        (AMPERE, resized(m=1568), "none"),
        (TURING, SPEC, "none"),
        (AMD, SPEC, "none"),
    ],
)
def test_only_a_near_winner_replaces_the_default_but_any_seeds(chooser, device, spec, match):
    assert choose(chooser, (device, entry(spec, 999, 32))) == (set(), None if match == "none" else tiled(32), match)
    assert chooser.seeds(SPEC, HERE) == [tiled(32)]


def test_seeds_come_nearest_first_and_once(chooser):
    choose(chooser, entry(resized(m=1), 16, 64), entry(resized(m=3000), 64, 32), (AMPERE, entry(SPEC, 128)))
    assert chooser.seeds(SPEC, HERE) == [tiled(64), tiled(32), tiled(128), tiled(16)]
    assert chooser.seeds(SPEC, HERE, limit=1) == [tiled(64)]
    assert chooser.seeds(Spec("reduction-0", kind="reduction"), HERE) == []


@pytest.mark.parametrize(
    ("here", "there", "key", "used", "match"),
    [
        (CPU, CPU, GRAPH, True, "exact"),
        (CPU, CPU, OTHER_SHAPE, True, "partial"),
        (CPU, DeviceKey("CPU arm64", "cpu"), GRAPH, True, "other_device"),
        (CPU, GPU, GRAPH, False, "other_device"),
        (HERE, CPU, GRAPH, False, "other_device"),
        (HERE, SIBLING, GRAPH, True, "other_device"),
        (HERE, GPU, OTHER_SHAPE, False, "none"),
    ],
)
def test_where_a_graphs_options_carry_over(chooser, here, there, key, used, match):
    options = frozenset({"channels_last"})
    stored = (DeviceKey.of(there), graph(key=key, disabled=options))
    assert choose(chooser, stored, device=here) == (options if used else set(), None, match)
    assert chooser.option_seeds(GRAPH, here) == [options]


def test_the_match_covers_every_graph_of_a_model(chooser):
    choose(chooser, graph(), device=CPU)
    chooser(other := "00000000-000000000000", CPU)
    assert tuple(map(chooser.match_of, ([GRAPH, other], [GRAPH], []))) == ("partial", "exact", "none")


def test_the_nearest_of_100_000_is_found_quickly(chooser):
    raw = encode(entry(SPEC, 16))
    table = chooser.store.config.section(GPU).kernels
    table.extend(raw | {"signature": f"matmul-{m}", "sizes": SPEC.sizes | {"m": 100 * m}} for m in range(1, 100_000))
    table.replace(entry(resized(m=3137), 64))
    assert choose(chooser) == (set(), tiled(64), "partial")
    began = time.process_time()
    for m in range(100):
        assert chooser.seeds(resized(m=977 * m), HERE)
    assert time.process_time() - began < 2


def test_fuzzed_files_give_only_feasible_choices(tmp_path):
    warnings.simplefilter("ignore", ConfigWarning)
    rng, picked = random.Random(2), 0
    for _ in range(500):
        try:
            config = parse_config(mutate_values(rng), "test")
        except ConfigError:
            config = TunedConfig()
        chooser = StoredChooser(ConfigStore(tmp_path / "net.json", config))
        choices = chooser(GRAPH, HERE)
        found = {choices.pick(SPEC), choices.pick(resized(m=3000)), *chooser.seeds(SPEC, HERE)} - {None}
        assert found <= {tiled(64), tiled(128, 8)}
        picked += bool(found)
    assert picked > 250
