import base64
import re
from xml.etree import ElementTree

import pytest

import nbtune
from autotune.comparing import Row, Standings

pytest.importorskip("IPython")
HOSTILE = "<img src=x onerror=alert(1)>$a^$"


def test_users_text_stays_text_and_nothing_needs_a_network():
    assert nbtune.compare  # Its first use attaches the views.
    timed = {"first_call_s": 1.0, "steady_ms": 2.0, "steady_range_ms": (1.9, 2.1)}
    rows = [
        Row("eager", **timed),
        Row(HOSTILE, "wrong", HOSTILE, notes=(HOSTILE,), **timed),
        Row("x", "failed", HOSTILE),
    ]
    html = Standings(HOSTILE, HOSTILE, rows, [HOSTILE])._repr_html_()
    assert html.count("<img") == 1 and html.count("&lt;img src=x") == 7
    assert not re.search(r"<script|<svg|https?:", html)
    chart = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]+)', html)[1]))
    assert {HOSTILE, "2 ms, wrong answer"} <= set(chart.itertext())


def test_the_line_magic_and_the_cell_magic(shell, capsys):
    shell.run_cell("%load_ext nbtune").raise_error()
    shell.run_cell("found = %compare -b 'aot_eager' --freeze net(x * -1)").raise_error()
    assert [row.backend for row in shell.user_ns["found"]] == ["eager", "aot_eager"]
    cell = "%%compare --backends=absent, eager\nwith torch.autocast('cpu'):\n    y = net(x)"
    result = shell.run_cell(cell).result
    assert result["eager"].error > 1e-4 and "y" in shell.user_ns
    assert re.search(r"absent +missing: No backend", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("line", "words"), [("", "needs a call"), ("--fast net(x)", "'--fast'"), ("-b", "'-b'"), ("net(x", "Line 1 is not")]
)
def test_a_bad_line_gets_a_short_error(line, words, shell):
    shell.run_cell("%load_ext nbtune").raise_error()
    error = shell.run_cell(f"%compare {line}").error_in_exec
    assert isinstance(error, nbtune.NbtuneError) and words in str(error)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("%compare net(x) --freeze -b eager", {"freeze": True, "backends": "eager"}),
        ("%compare --tune net(x)  # it's --freeze", {"budget": "60s"}),
        ("%compare --tune 2m net(x * -1) --config 'a #b.json'", {"budget": "2m", "config": "a #b.json"}),
        ("%%compare --tune --repeat #it's\nnet(x)", {"budget": "60s", "repeat": True}),
        ("def f(mine):\n    %compare mine(x)\nf(net)", {}),
        ("""%%compare --model 'all["a"]'\nall = dict(a=net)\nall["a"](x)\nnn.ReLU()(x)""", {}),
    ],
)
def test_options_as_people_write_them(shell, monkeypatch, cell, options):
    calls = []
    monkeypatch.setattr("autotune.comparing.compare", lambda model, args, kwargs, **given: calls.append((model, given)))
    shell.run_cell("%load_ext nbtune").raise_error()
    shell.run_cell(cell).raise_error()
    assert calls == [(shell.user_ns["net"], options)]
