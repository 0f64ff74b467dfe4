"""The reference has every public name, argument, field and option, and none that the code lacks."""

import dataclasses
import inspect
import re
import tomllib
from typing import get_args

import pytest
from typer.main import get_command

import nbtune
import nbtune.backend
from autotune.backend.options import parse_options
from autotune.comparing import backends, results
from autotune.profiling import Profile
from autotune.profiling.peaks import Peaks
from autotune.profiling.verdict import Verdict
from autotune.report.report import ConfigMatch, FleetReport, KernelReport, Mode, Report
from compiler.engine.settings import Fallback, PlanSummary
from compiler.frontend.dropin import CompiledFunction
from compiler.ir.device import TARGETS
from compiler.ir.graph import Origin
from compiler.ir.options import OPTIONS
from compiler.saved.report import LoadReport
from nbtune.cli import app
from tests.docs.pages import PACKAGES, ROOT, blocks, row_heads, sections, text_of

API, MAGICS, COMMANDS = (sections(f"docs/{name}.md") for name in ("api", "magics", "command-line"))
FUNCTIONS = [name for name in nbtune.__all__ if inspect.isfunction(getattr(nbtune, name))]


def documented(text):
    """Without a method's parameters or an option's value."""
    return {re.match(r"[^ (]+", head)[0] for head in row_heads(text)}


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return {name for name in (*fields, *vars(cls)) if not name.startswith("_")}


def arguments(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters}


def flags(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


TABLES = {
    "API reference": nbtune.__all__,
    "compile and autotune": arguments(nbtune.compile, nbtune.autotune),
    "The result": members(CompiledFunction),
    "Fusions": OPTIONS,
    "The report": members(Report),
    "load": arguments(nbtune.load),
    "A loaded model's report": members(LoadReport),
    "profile": arguments(nbtune.profile),
    "A profile": members(Profile),
    "compare": arguments(nbtune.compare),
    "Backends": backends.DEFAULTS,
    "A comparison": members(results.Standings),
    "A comparison's row": members(results.Row),
    "A row's status": get_args(results.Status),
    "nbtune.backend": nbtune.backend.__all__,
}


@pytest.mark.parametrize("heading", TABLES)
def test_each_table_lists_what_the_code_has(heading):
    assert documented(API[heading]) == set(TABLES[heading])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_signatures_are_the_codes(name):
    signature = inspect.signature(getattr(nbtune, name))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    shown = " ".join(word for block in blocks("docs/api.md") for word in block.code.split())
    assert f"{name}{inspect.Signature(bare)}" in shown


@pytest.mark.parametrize(
    ("row", "names"),
    {
        "kernels": members(KernelReport) | members(Origin),
        "fallbacks": members(Fallback),
        "plans": members(PlanSummary),
        "fleet": members(FleetReport),
        "mode": get_args(Mode),
        "target": TARGETS,
        "verdict": members(Verdict),
        "roofline": Peaks._fields,
    }.items(),
)
def test_a_row_names_its_parts_and_values(row, names):
    line = next(line for text in API.values() for line in text.splitlines() if line.startswith(f"| `{row}`"))
    assert not [name for name in names if f"`{name}`" not in line]


def test_every_config_match_is_explained():
    assert documented(sections("docs/config-file.md")["What a model takes from it"]) == set(get_args(ConfigMatch))


def test_the_extras():
    extras = tomllib.loads(text_of("pyproject.toml"))["project"]["optional-dependencies"]
    assert documented(sections("docs/guide.md")["Install"]) == set(extras)


def test_the_backends_options():
    with pytest.raises(nbtune.NbtuneError) as refusal:
        parse_options({"unknown": 1}, None)
    known = re.findall(r"\w+", str(refusal.value).partition("Its options are:")[2])
    assert documented(API["The `torch.compile` backend"]) == set(known)


def test_the_environment_variables():
    source = "".join(path.read_text(encoding="utf-8") for name in PACKAGES for path in (ROOT / name).rglob("*.py"))
    assert documented(API["Environment"]) == set(re.findall(r"\bNBTUNE_[A-Z_]+", source))


def test_the_magics_and_their_options():
    pytest.importorskip("IPython")

    class Shell:
        def register_magics(self, *classes):
            self.helps = {name: getattr(cls, name).__doc__ for cls in classes for name in cls.magics["cell"]}

    nbtune.load_ipython_extension(shell := Shell())
    pages = {heading.lstrip("%"): text for heading, text in MAGICS.items() if heading.startswith("%")}
    assert pages.keys() == shell.helps.keys()
    for name, text in pages.items():
        assert documented(text) == flags(shell.helps[name]), name


def test_the_commands_and_their_options():
    def leaves(command, words):
        yield words, command
        for name, child in getattr(command, "commands", {}).items():
            yield from leaves(child, [*words, name])

    listed, options = row_heads(COMMANDS["The command line"]), {}
    for words, command in leaves(get_command(app), ["nbtune"]):
        assert any(line.split()[: len(words)] == words for line in listed), words
        own = {name for parameter in command.params for name in parameter.opts if name.startswith("-")}
        options.setdefault(" ".join(words[1:2]), set()).update(own)
    assert options.pop("") <= flags(" ".join(listed))
    for name, own in options.items():
        assert documented(COMMANDS.get(name, "")) == own, name
