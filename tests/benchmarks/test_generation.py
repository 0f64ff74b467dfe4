import json

import pytest

from benchmarks.generation import main


@pytest.mark.slow
def test_tokens_are_counted_and_compared_with_eagers(tmp_path):
    name = "tests.benchmarks.samples:language_model"
    assert main([name, "--tokens", "5", "--parts", "untuned", "--device", "cpu", "--output", str(tmp_path)]) == 0
    entry = json.loads((tmp_path / "cpu-generation.json").read_text())["workloads"][name]
    assert entry["equal_tokens"] == 5 and len(entry["plans"]) == 2
    assert not entry["calls"]["eager"] and entry["top_p_tokens_per_s"] > 0 and entry["nbtune_first_token_ms"] > 0
    assert entry["nbtune_tokens_per_s"] > 0 and entry["eager_tokens_per_s"] > 0
