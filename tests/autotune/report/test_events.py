"""Calls and events in a report's data, text and card."""

import copy
import json

import torch

import nbtune
from nbtune.backend import backend, reports


def scale(x, text):
    return x.sin() * len(text)


@torch.no_grad()
def test_the_report_is_live_and_leaves_out_our_own_calls(device):
    x = torch.randn(4, device=device)
    fast = nbtune.compile(scale, (x, "a"), strict=True, compile_after=1)
    report = fast.report
    nbtune.profile(fast, (x, "a"))
    assert report.calls == {"compiled": 0, "eager": 0}
    fast(x, "a"), fast(x, "<script>"), fast(x, "<script>")
    data = json.loads(json.dumps(report.to_dict()))
    assert data["calls"] == copy.deepcopy(report).calls == {"compiled": 2, "eager": 1}
    assert [event["kind"] for event in data["events"]] == ["compiled", "eager", "compiled"]
    assert set(data["events"][0]) == {"kind", "reason", "inputs", "count", "seconds"}
    text, card = repr(report), report._repr_html_()
    assert "2 compiled, 1 eager" in text and "`text` changed from 'a' to '<script>'" in text
    assert "2 compiled, 1 eager" in card and "&lt;script&gt;" in card and "<script>" not in card


@torch.no_grad()
def test_the_backend_counts_for_each_graph(device):
    fast = torch.compile(lambda x: x.cos() * 3, backend=backend, dynamic=True, options={"strict": True})
    for size in (4, 4, 4, 5, 6):
        fast(torch.randn(size, device=device))
    assert reports()[-1].calls == {"compiled": 3, "eager": 2}
    event = reports()[-1].events[-1]
    assert "No plan was ready" in event.reason and (event.count, event.inputs) == (2, "6 float32")
