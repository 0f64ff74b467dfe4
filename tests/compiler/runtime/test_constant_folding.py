"""Plans of one graph share their repacked weights, until the weights are taken in again."""

import torch
import torch.nn.functional as F

from compiler.kernels.candidate import Choices
from tests.support import Compiled


def test_another_plan_reuses_what_it_can_and_a_refresh_updates_it():
    x, weight = torch.randn(1, 8, 5, 5), torch.randn(8, 8, 3, 3)
    compiled = Compiled(lambda x, w: F.conv2d(x, w).relu(), [x, weight], "cpu", weights=[1], freeze=True)
    other = compiled.program.assemble(Choices(frozenset({"epilogue"})))
    [ours], [theirs] = (each.constants().values() for each in (compiled.executable, other))
    assert ours is theirs and other.plan is not compiled.executable.plan
    weight.neg_()
    compiled.program.refresh([x, weight])
    torch.testing.assert_close(compiled(x, weight)[0], F.conv2d(x, weight).relu())


def test_other_weights_reach_every_plan_of_the_graph():
    x, first, second = torch.randn(1, 8, 5, 5), torch.randn(8, 8, 3, 3), torch.randn(8, 8, 3, 3)
    compiled = Compiled(F.conv2d, [x, first], "cpu", weights=[1], freeze=True)
    rival = compiled.program.assemble(Choices())
    torch.testing.assert_close(compiled(x, second)[0], F.conv2d(x, second))
    compiled.program.install(rival)
    torch.testing.assert_close(compiled(x, second)[0], F.conv2d(x, second))
