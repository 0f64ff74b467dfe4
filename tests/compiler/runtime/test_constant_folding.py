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


def test_other_weights_at_the_same_address_are_not_mistaken_for_the_first():
    x, memory = torch.randn(1, 8, 5, 5), torch.randn(8, 8, 3, 3).numpy()
    executable = Compiled(F.conv2d, [x, torch.from_numpy(memory)], "cpu", weights=[1], freeze=True).executable
    [first] = executable._settle(executable.plan, [x, torch.from_numpy(memory)]).values()
    memory *= -1
    [second] = executable._settle(executable.plan, [x, torch.from_numpy(memory)]).values()
    assert torch.equal(second, -first)
