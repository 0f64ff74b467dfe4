"""A profile as static HTML that needs no kernel, script or network."""

from __future__ import annotations

from typing import NamedTuple

from autotune.profiling import Profile
from autotune.profiling.tables import ModuleRow
from compiler.support.redaction import redacted
from compiler.support.units import byte_size, duration
from notebook_ext.profiling.heat import listings
from notebook_ext.profiling.roofline import roofline
from notebook_ext.rendering import render, render_document

# A large model's profile stays small enough to save and share. `to_dataframe` has the rest.
_MOST_MODULES = 50
_MOST_KERNELS = 25


class Branch(NamedTuple):
    name: str
    depth: int
    kind: str
    row: ModuleRow | None
    eager: ModuleRow | None


def render_profile(profile: Profile, page: bool = False) -> str:
    """With `page`, a whole document, with no absolute path."""
    shown = listings(profile, redact=page)  # First, while files of one name can still be told apart.
    profile = redacted(profile) if page else profile
    html = render(
        "profile",
        profile=profile,
        listings=shown,
        tree=_tree(profile),
        roofline=roofline(profile),
        most_kernels=_MOST_KERNELS,
        duration=lambda ms: duration(ms).replace("us", "µs").replace(" ", "\N{NO-BREAK SPACE}"),
        memory=lambda nbytes: byte_size(nbytes).replace(" ", "\N{NO-BREAK SPACE}"),
    )
    return render_document(f"Profile of {profile.name}", html) if page else html


def _tree(profile: Profile) -> list[Branch]:
    """The slowest modules. None takes longer than its parent, so no parent is left out."""
    rows = {row.module: row for row in profile.modules}
    eager = {row.module: row for row in profile.eager.modules} if profile.eager else {}
    every = eager | {name: row for name, row in rows.items() if name not in eager}
    paths = {name: tuple(name.split(".")) if name else () for name in every}
    turns = {path: turn for turn, path in enumerate(paths.values())}

    def share(name: str) -> float:
        return max(table[name].total_ms / table[""].total_ms for table in (rows, eager) if name in table)

    def position(name: str) -> list[int]:
        return [turns.get(paths[name][: depth + 1], 0) for depth in range(len(paths[name]))]

    chosen = sorted(sorted(every, key=lambda name: -share(name))[:_MOST_MODULES], key=position)
    return [
        Branch(name.rpartition(".")[2], len(paths[name]), every[name].kind, rows.get(name), eager.get(name))
        for name in chosen
    ]
