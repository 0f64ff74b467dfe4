"""A graph break or a note names the user's line and a cure, in plain words."""

import re
import threading
import time

import pytest
import torch
from torch import nn

import nbtune

LOCK, DRAWS = threading.Lock(), torch.Generator()


def locked(x):
    with LOCK:
        return x + 1


def within_a_statement(x):
    y = (x + 1).relu()
    y = y * 2
    for _ in iter(LOCK.locked, False):
        pass
    return y


CASES = {
    "print": (lambda x: print(x.shape) or x + 1, "Print after the call"),
    "Tensor.item()": (lambda x: x * x.sum().item(), "Keep the value in a tensor"),
    "torch.allclose": (lambda x: x + torch.allclose(x, x * 2), "Keep the value in a tensor"),
    "Data-dependent size": (lambda x: x[x > 0] + 1, "torch.where"),
    "time.sleep": (lambda x: time.sleep(0) or x + 1, "Move it out"),
    "torch.Generator": (lambda x: x + torch.randn(4, generator=DRAWS), "pass them in"),
    "with lock": (locked, "Move it out"),
    None: (within_a_statement, "Move it out"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_break_has_a_line_and_a_cure(name):
    function, cure = CASES[name]
    fast = nbtune.compile(function, strict=True)
    fast(torch.randn(4))
    found = fast.report.fallbacks[0]
    assert name in (None, found.op) and cure in found.reason and re.fullmatch(rf"{__file__}:\d+", found.where)
    assert not any(re.search("Dynamo|step_unsupported|config", each.op + each.reason) for each in fast.report.fallbacks)


def test_a_note_says_where_python_objects_change():
    seen = []

    def forward(x):
        seen.append(x.sum().item())
        return x + 1

    [note] = nbtune.compile(forward, torch.randn(4)).report.notes
    assert f"changes Python objects at {__file__}:{forward.__code__.co_firstlineno + 1}." in note


def test_nobody_who_trains_is_told_to_call_eval():
    fast, x = nbtune.compile(nn.Linear(4, 4), compile_after=0, strict=True), torch.randn(2, 4)
    with torch.no_grad():
        fast(x)
    assert any(".eval()" in note for note in fast.report.notes)
    fast(x).sum().backward()
    assert ".eval()" not in str(fast.report)
