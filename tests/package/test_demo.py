import re
import sys

import torch

from nbtune import demo


def test_without_a_gpu_or_torchvision_it_shows_and_checks_kernels_and_says_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert demo.main() == 0
    shown = capsys.readouterr().out
    assert "pip install torchvision" in shown
    assert "@triton.jit" in shown
    assert re.search(r"interpreter.*Error.* [1-9]\d* generated kernels.*need a GPU", shown, re.DOTALL)
