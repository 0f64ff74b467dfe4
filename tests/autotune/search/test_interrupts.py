import importlib
import signal
import sys
import time

import pytest

from autotune.interrupts import interruptible


@pytest.fixture
def module(tmp_path, monkeypatch):
    def write(body):
        (tmp_path / "interrupted.py").write_text(f"import signal, time\n{body}\nfinished = True")
        return "interrupted"

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    sys.modules.pop("interrupted", None)


@pytest.mark.parametrize("more_work", [0, 60])
def test_an_interrupt_waits_for_an_import_to_end(module, more_work):
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt), interruptible():
        importlib.import_module(module("signal.raise_signal(signal.SIGINT); time.sleep(0.2)"))
        time.sleep(more_work)
    assert sys.modules["interrupted"].finished and time.monotonic() - began < 30


def test_a_second_interrupt_ends_an_import_that_hangs(module):
    name = module("signal.raise_signal(signal.SIGINT); time.sleep(0.6); signal.raise_signal(signal.SIGINT)")
    with pytest.raises(KeyboardInterrupt), interruptible():
        importlib.import_module(name)
    assert name not in sys.modules


def test_the_users_own_handler_stays_in_charge():
    heard = []
    usual = signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    try:
        with interruptible():
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert heard
