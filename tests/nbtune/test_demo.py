"""The whole demo runs in test_installed.py."""

import sys

from rich.console import Console

from nbtune import demo


def test_a_small_model_stands_in_if_torchvision_does_not_fit_torch(tmp_path, monkeypatch, capsys):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torchvision", raising=False)
    assert isinstance(demo._main_model(Console(soft_wrap=True))[1], demo.SmallNet)
    assert "nms does not exist). To fix: pip install torchvision" in capsys.readouterr().out
