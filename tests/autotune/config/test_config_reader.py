import json
import random
import time

import pytest

from autotune.config import ConfigError, ConfigStore
from autotune.config.reader import MAX_BYTES, parse_config, read_config
from autotune.config.writer import render
from compiler.support.errors import UsageError
from tests.autotune.config.samples import GPU, SAMPLE, kernel, kernels_in, mutate_values, save

TEXT = SAMPLE.read_text()
LINES = TEXT.splitlines(keepends=True)


def backwards(value):
    if isinstance(value, dict):
        return {name: backwards(item) for name, item in reversed(value.items())}
    return [backwards(item) for item in reversed(value)] if isinstance(value, list) else value


RESAVED = {
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "tabs": json.dumps(json.loads(TEXT), indent="\t").encode(),
    "one line": json.dumps(json.loads(TEXT), separators=(",", ":")).encode(),
    "re-ordered": json.dumps(backwards(json.loads(TEXT))).encode(),
}
DAMAGED = {
    "empty": ("", "line 1: the file is empty"),
    "truncated": ("".join(LINES[:5]) + '"gra', "line 6: the file is truncated"),
    "conflict": ("".join([*LINES[:7], "<<<<<<< HEAD\n=======\n>>>>>>> b\n", *LINES[7:]]), "line 8: git conflict"),
    "typo": (TEXT.replace('"cpu",', '"cpu"'), "line 7: not valid JSON at column 7"),
    "twice": (TEXT + TEXT, f"line {len(LINES) + 1}: not valid JSON"),
    "other json": ('{"name": "a package"}', "line 1: not a tuned config"),
    "a list": ("[1]", "line 1: not a tuned config"),
    "python": ("import torch\n", "line 1: not a tuned config"),
    "binary": (b"PK\x03\x04\n\x80\x81", "line 2: not a tuned config"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\n", "line 1: this is a Git LFS pointer"),
    "newer": (TEXT.replace('config": 1', 'config": 2'), "line 2: format 2 is newer.*Upgrade"),
    "no format": (TEXT.replace('config": 1', 'config": true'), "line 2: .*not a format number"),
    "no devices": ('{"nbtune_config": 1}', '"devices" should be a list'),
    "bad device": (TEXT.replace('"sm90"', "90"), "device 2 needs"),
    "comment": ("// ours\n" + TEXT, "line 1: JSON allows no comments"),
    "last comma": (TEXT.replace('"kernels": []', '"kernels": [],'), "line 1[01]: JSON allows no comma"),
    "deep": ('{"a":\n' + "[" * 100_000, "not a tuned config: nested too deep"),
    "two boms": (("\ufeff" + TEXT).encode("utf-8-sig"), r"line 1: an invisible character \(U\+FEFF\)"),
    "ctrl-z": (TEXT + "\x1a", rf"line {len(LINES) + 1}: an invisible character \(U\+001A\)"),
    "ansi": (TEXT.replace('"sm90"', '"é"').encode("cp1252"), "line 14: .*not UTF-8 text"),
    "utf-16 conflict": ("{\r\n<<<<<<< HEAD\r\n".encode("utf-16"), "line 2: git conflict"),
    "utf-16 newer": (TEXT.replace('config": 1', 'config": 2').encode("utf-16"), "format 2 is newer"),
    "long number": ('{"a":\n' + "9" * 5000 + "}", "line 2: .*digits"),
}


@pytest.mark.parametrize("data", RESAVED.values(), ids=RESAVED)
def test_a_resaved_file_reads_the_same(data):
    assert render(parse_config(data, "test")) == TEXT


@pytest.mark.parametrize(("content", "message"), DAMAGED.values(), ids=DAMAGED)
def test_damage_is_named_with_file_and_line(tmp_path, content, message):
    path = tmp_path / "net.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ConfigError, match=f"net.json[,:] {message}") as caught:
        ConfigStore.open(path)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < len(str(path)) + 160


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_cut_anywhere_is_called_truncated(encoding):
    data = TEXT.rstrip().encode(encoding)
    for length in range(4, len(data), 3):
        with pytest.raises(ConfigError, match="truncated"):
            parse_config(data[:length], "test")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_repeated_field_is_refused_since_it_would_lose_entries(encoding):
    # What is left when someone settles a git conflict by keeping both sides.
    text = TEXT.replace('"kernels": []\n    },\n    {\n', '"kernels": [],\n')
    with pytest.raises(ConfigError, match='"name" twice'):
        parse_config(text.encode(encoding), "test")


def test_brackets_and_quotes_in_text_are_not_nesting(tmp_path):
    label = '\\"[{' * 100 + "\\"
    assert kernels_in(save(tmp_path / "net.json", kernel(label=label)))[0].label == label


def test_paths_that_are_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.json does not exist"):
        ConfigStore.open(tmp_path / "absent.json", must_exist=True)
    with pytest.raises(ConfigError, match="is a folder"):
        ConfigStore.open(tmp_path)
    for value in (3, "", {"a": 1}, True):
        with pytest.raises(UsageError, match="Give the path"):
            ConfigStore.open(value)


def test_a_folder_is_called_one_on_windows_too(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("autotune.config.reader.open", refuse, raising=False)
    with pytest.raises(ConfigError, match="is a folder"):
        read_config(tmp_path)


def test_too_large_or_too_deep_is_refused_within_a_second(tmp_path):
    large = tmp_path / "large.json"
    with large.open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    deep = b"[" * MAX_BYTES
    began = time.process_time()
    with pytest.raises(ConfigError, match="limit is 64 MB"):
        read_config(large)
    with pytest.raises(ConfigError, match="too deep"):
        parse_config(deep, "test")
    assert time.process_time() - began < 1


def test_100_000_entries_load_within_two_seconds(tmp_path):
    line = next(line for line in LINES if '"signature": "matmul' in line)
    many = "".join(line.replace("3fa8c1d07e52", f"{index:012x}") for index in range(100_000))
    path = tmp_path / "large.json"
    path.write_text(TEXT.replace(line, many + line))
    began = time.process_time()
    config = read_config(path)
    assert time.process_time() - began < 2
    assert config.sections[GPU].kernels.get(f"matmul-{99_999:012x}")[0].time_us == 7.25


def mutate_bytes(rng):
    data = bytearray(TEXT.encode(rng.choice(["utf-8", "utf-8", "utf-16"])))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        pieces = [b"", rng.randbytes(1), b"NaN", b"1e999", b"\\ud800", b'"', b"[", b"-", data[at - 40 : at]]
        data[at : at + rng.choice([0, 1, 1, 20])] = rng.choice(pieces)
    return bytes(data)


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_values])
def test_fuzz_gives_a_short_error_or_a_config_that_saves_unchanged(mutate):
    rng, opened = random.Random(0), 0
    for _ in range(1000):
        try:
            config = parse_config(mutate(rng), "test")
        except ConfigError as error:
            assert str(error).isprintable() and len(str(error)) < 250
            continue
        opened += 1
        problems = []
        for section in config.sections.values():
            list(section.kernels.entries(problems.append)), list(section.graphs.entries(problems.append))
        assert all(problem.isprintable() for problem in problems)
        text = render(config)
        assert render(parse_config(text.encode(), "test")) == text
    assert 100 < opened < 1000
