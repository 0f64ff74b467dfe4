"""Stop and the explorer's kernel tab on a GPU, through a Jupyter kernel: its interrupts reach the workers too."""

import json
import re

import pytest

from tests.processes import descendants_running

jupyter_client = pytest.importorskip("jupyter_client")
pytestmark = pytest.mark.gpu

PATIENCE_S = 200
CELL = """%%compile --tune 1h --freeze --config net.json
import torch
from torch import nn
model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.GELU()).eval().cuda().half()
model(x := torch.randn(8, 32, 64, 64).cuda().half())
"""
IS_RIGHT = """
with torch.no_grad():
    torch.testing.assert_close(model_compiled(x), model(x), atol=2e-3, rtol=2e-3)
assert model_compiled.report.mode == "gpu" and model_compiled.report.triton_kernels
"""
EXPLORE = """
explorer = model_compiled.report.explore()
pane = explorer.kernels
other = [each for each in pane.kernel.space.suggestions if each.settings and each != pane.kernel.current][-1]
pane.variant.value = other.variant
for name, value in other.knobs.items():
    pane.knobs[name].value = value
"""


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = jupyter_client.manager.start_new_kernel(cwd=folder)

    def run(self, code, stop_at=None):
        """What it printed and showed."""
        return self._follow(self.client.execute(code), stop_at)

    def click(self, button, stop_at=None):
        """The explorer's status afterwards."""
        comm = json.loads(self.run(f"print(__import__('json').dumps({button}.model_id))"))
        click = {"comm_id": comm, "data": {"method": "custom", "content": {"event": "click"}}}
        self.client.shell_channel.send(message := self.client.session.msg("comm_msg", click))
        self._follow(message["msg_id"], stop_at)
        return self.run("print(explorer.status.value)")

    def workers(self):
        return descendants_running("autotune.workers", self.manager.provisioner.pid)

    def _follow(self, request, stop_at):
        shown = ""
        while True:
            message = self.client.get_iopub_msg(timeout=PATIENCE_S)
            content = message["content"]
            assert message["msg_type"] != "error", "\n".join(content["traceback"])
            if content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == request:
                assert not stop_at, shown
                return shown
            shown += (text := content.get("text") or str(content.get("data", "")))
            if stop_at and stop_at(text):
                self.manager.interrupt_kernel()
                stop_at = None


@pytest.fixture
def kernel(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_stop_keeps_the_best_kernels_and_the_explorer_goes_on_from_them(kernel, tmp_path):
    kernel.run("%load_ext nbtune")
    card = kernel.run(CELL, stop_at=lambda text: "Tuning kernels" in text and re.search(r"\d\d trials", text))
    assert "The search was interrupted" in card and not kernel.workers()
    assert json.loads((tmp_path / "net.json").read_text())["devices"][0]["kernels"]
    kernel.run(IS_RIGHT + EXPLORE)

    assert "Stopped." in kernel.click("pane.survey", stop_at=lambda text: "Timed 1 of" in text)
    assert not kernel.workers()
    assert "Alone it takes" in kernel.click("pane.time") and kernel.workers()
    assert "The model now uses it" in kernel.click("pane.keep")
    kernel.run(f"{IS_RIGHT}assert other.knobs in [each.knobs for each in model_compiled.report.kernels]")
