"""A tuned config, and the difference between two, in words and columns."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

from autotune.config.entries import Entry, GraphEntry, KernelEntry, Pick
from autotune.config.errors import printable
from autotune.config.tables import Section, Table, TunedConfig, canonical, name_of, version_of
from compiler.support.units import counted
from nbtune.cli.output import columns, complain, say

USUAL_ROWS = 1000
_LISTED_PROBLEMS = 10


def summary(config: TunedConfig) -> str:
    return f"{counted(len(config.sections), 'device')}, {_contents(*config.sections.values())}"


def show(path: Path, config: TunedConfig, limit: int | None) -> None:
    say(f"{path}: {summary(config)}")
    problems: list[str] = []
    for device in sorted(config.sections):
        section = config.sections[device]
        graphs = list(islice(section.graphs.entries(problems.append), limit))
        kernels = list(islice(section.kernels.entries(problems.append), limit))
        say()
        say(f"{printable(device)}: {_contents(section)}", "bold")
        versions = {entry.tuned_with for entry in graphs} | {entry.tuned_with for entry in kernels}
        for libraries in sorted(versions - {""})[:5]:
            say(f"  tuned with {printable(libraries)}")
        _table(("graph", "model", "time", "search", "choices"), [_graph_row(entry) for entry in graphs])
        _table(("kernel", "work", "sizes", "time", "search", "best"), [_kernel_row(entry) for entry in kernels])
        if limit is not None and limit < max(len(section.graphs.raw), len(section.kernels.raw)):
            say(f"  Only the first {limit:,} of each are listed. Add --all for the rest.")
    _warn(path, problems)


def warn_of_malformed(path: Path, config: TunedConfig) -> None:
    problems: list[str] = []
    for section in config.sections.values():
        for table in (section.graphs, section.kernels):
            list(table.entries(problems.append))
    _warn(path, problems)


def diff(old: TunedConfig, new: TunedConfig) -> bool:
    """Print the differences, and return whether there are any."""
    marks: Counter[str] = Counter()
    for device in sorted(old.sections.keys() | new.sections.keys()):
        before, after = old.sections.get(device, Section()), new.sections.get(device, Section())
        rows = [*_changes(before.graphs, after.graphs), *_changes(before.kernels, after.kernels)]
        marks.update(row[0] for row in rows)
        if rows:
            say(printable(device), "bold")
            for line in columns(rows):
                say(f"  {line}")
    say(f"{marks['+']} added, {marks['-']} removed, {marks['~']} changed." if marks else "No differences.")
    return bool(marks)


def _changes(before: Table[Any], after: Table[Any]) -> Iterator[tuple[str, str, str, str]]:
    for name in sorted(before.raw.keys() | after.raw.keys()):
        if canonical(before.raw.get(name)) == canonical(after.raw.get(name)):
            continue
        old, new = ({version_of(entry): entry for entry in table.get(name)} for table in (before, after))
        for version in sorted(old.keys() | new.keys()):
            was, now = old.get(version), new.get(version)
            if was != now:
                entry = new[version] if now else old[version]
                mark, detail = ("~", _change(was, now)) if was and now else ("+" if now else "-", _outcome(entry))
                yield mark, _name(entry), _subject(entry), detail
        old_bad, new_bad = before.malformed(name), after.malformed(name)
        for mark, ours, theirs in (("-", old_bad, new_bad), ("+", new_bad, old_bad)):
            for text in sorted(ours.keys() - theirs.keys()):
                yield mark, printable(name, 60), "malformed", ours[text]


def _change(old: Any, new: Any) -> str:
    parts = []
    if old.time_us != new.time_us:
        parts.append(f"{_time(old)} -> {_time(new)}")
    if _choice(old) != _choice(new):
        parts.append(f"{_choice(old)} -> {_choice(new)}")
    if isinstance(old, GraphEntry):
        parts += [
            f"{printable(signature, 60)}: {_pick(old.picks.get(signature))} -> {_pick(new.picks.get(signature))}"
            for signature in sorted(old.picks.keys() | new.picks.keys())
            if old.picks.get(signature) != new.picks.get(signature)
        ]
    if _search(old) != _search(new):
        parts.append(f"{_search(old)} -> {_search(new)}")
    others = [item.name for item in fields(old) if getattr(old, item.name) != getattr(new, item.name)]
    return "; ".join(parts) or "differs in " + ", ".join(others).replace("best", "the runners-up")


def _contents(*sections: Section) -> str:
    graphs = sum(len(section.graphs.raw) for section in sections)
    kernels = sum(len(section.kernels.raw) for section in sections)
    return f"{counted(graphs, 'graph')}, {counted(kernels, 'kernel')}"


def _table(headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    if rows:
        say()
        for index, line in enumerate(columns([headings, *rows])):
            say(f"  {line}", "" if index else "dim")


def _graph_row(entry: GraphEntry) -> tuple[str, ...]:
    return _name(entry), _subject(entry), _time(entry), _search(entry), _choice(entry)


def _kernel_row(entry: KernelEntry) -> tuple[str, ...]:
    return _name(entry), printable(entry.label, 60), _sizes(entry), _time(entry), _search(entry), _choice(entry)


def _name(entry: Entry) -> str:
    return printable(name_of(entry), 60) + (f" v{entry.version}" if isinstance(entry, KernelEntry) else "")


def _subject(entry: Entry) -> str:
    return _sizes(entry) if isinstance(entry, KernelEntry) else printable(entry.label, 60)


def _sizes(entry: KernelEntry) -> str:
    return printable(" ".join([entry.dtype, *(f"{name}={size}" for name, size in sorted(entry.sizes.items()))]))


def _time(entry: Entry) -> str:
    if entry.time_us == float("inf"):
        return "untimed"
    return f"{entry.time_us:g} us" if entry.time_us < 1000 else f"{entry.time_us / 1000:g} ms"


def _search(entry: Entry) -> str:
    return f"{len(entry.tried)} tried, {'finished' if entry.finished else 'unfinished'}"


def _choice(entry: Entry) -> str:
    if isinstance(entry, KernelEntry):
        return printable(entry.best[0].candidate) if entry.best else "the default"
    options = f"without {printable(', '.join(sorted(entry.disabled)))}" if entry.disabled else "all options on"
    return f"{options}, {counted(len(entry.picks), 'pick')}" + (", eager is faster" if entry.eager_faster else "")


def _pick(pick: Pick | None) -> str:
    return f"{printable(pick.candidate)} (v{pick.version})" if pick else "no pick"


def _outcome(entry: Entry) -> str:
    return f"{_time(entry)}, {_choice(entry)}"


def _warn(path: Path, problems: list[str]) -> None:
    for problem in problems[:_LISTED_PROBLEMS]:
        complain("warning", f"{printable(path, 1000)}: cannot use {problem}.")
    if len(problems) > _LISTED_PROBLEMS:
        complain("warning", f"{printable(path, 1000)}: and {len(problems) - _LISTED_PROBLEMS:,} more.")
