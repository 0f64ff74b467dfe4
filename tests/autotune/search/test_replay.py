"""The search on real GPU timings of whole search spaces, from `python -m benchmarks.record_spaces`."""

import statistics

import pytest

from autotune.search.space import SearchSpace
from benchmarks import record_spaces
from benchmarks.replay_search import CLOSE, RECORDED, Recording
from tests.autotune.search.simulation import DEFAULT, GPU, SPACES, SUGGESTIONS, Spec, bowl_us, objection


@pytest.mark.parametrize("path", sorted(RECORDED.glob("*.json")), ids=lambda path: path.stem)
def test_forty_trials_get_within_five_percent_and_do_no_worse_than_random_search(path):
    recording = Recording.read(path)
    ours, chance = ([method(seed) for seed in range(20)] for method in (recording.search, recording.random_search))
    print(f"{path.stem}: search {statistics.mean(ours):.3f}, random {statistics.mean(chance):.3f} times the best")
    assert sum(ratio <= CLOSE for ratio in ours) >= 19
    assert statistics.mean(ours) <= statistics.mean(chance) + 0.01  # The timings' own noise.


def test_a_narrowed_space_is_recorded_whole_and_replays(tmp_path):
    space = record_spaces.narrowed(SearchSpace(SPACES, SUGGESTIONS, objection), most=60)
    times = {candidate: bowl_us(Spec(1), candidate) for candidate in space}
    assert 30 < len(times) <= 60 and space.suggestions[0] == DEFAULT
    record_spaces.write(tmp_path / "matmul.json", Spec(1), GPU, space, times)
    recording = Recording.read(tmp_path / "matmul.json")
    assert recording.times_us == times and list(recording.space) == list(space)
    assert recording.search(seed=0, trials=60) == 1 < recording.search(seed=0, trials=1)
