import pytest
import torch
from torch import nn

import nbtune
from tests.pipelines.test_jobs import Painter


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Linear(512, 512), nn.Linear(512, 4)

    def forward(self, x):
        x = self.large(x)
        return self.small(x)


def test_the_backward_pass_and_the_optimiser_go_to_modules_and_lines(device):
    net, x = Net().to(device), torch.randn(256, 512, device=device)
    optimizer = torch.optim.AdamW(net.parameters())

    def step(x):
        loss = net(x).square().mean()
        loss.backward()
        optimizer.step()

    profile = nbtune.profile(step, x)
    lines, modules = {row.code: row for row in profile.lines}, {row.module: row for row in profile.modules}
    assert optimizer.state[net.small.bias]["step"] == 1
    # The first layer's input needs no gradient, so it has one product in each pass. The second has two backward.
    assert lines["x = self.large(x)"].flops == modules["Net.large"].flops == 2 * (2 * 256 * 512 * 512)
    assert lines["return self.small(x)"].flops == 3 * (2 * 256 * 512 * 4) and not lines["loss.backward()"].flops
    assert lines["x = self.large(x)"].backward_ms == pytest.approx(modules["Net.large"].backward_ms)
    assert lines["optimizer.step()"].optimizer_ms == pytest.approx(profile.optimizer_ms) and profile.optimizer_ms
    assert modules["Net.large"].optimizer_ms == pytest.approx(profile.optimizer_ms * 512 / 516)
    assert sum(row.ms for row in profile.modules) == pytest.approx(profile.ms)
    assert "in the backward pass" in repr(profile) and "<th>Optimiser</th>" in profile._repr_html_()
    assert ".eval()" not in repr(profile)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_pipelines_modules_go_by_their_names(is_compiled, without_gradients):
    pipe = nbtune.compile(Painter(), strict=True) if is_compiled else Painter()
    pipe("a cat")
    profile = nbtune.profile(pipe, "dog")
    assert {"stages['denoiser']", "codec.decoder"} <= {row.module for row in profile.modules if row.total_ms}
    assert any("+" in row.op for row in profile.kernels) == is_compiled
