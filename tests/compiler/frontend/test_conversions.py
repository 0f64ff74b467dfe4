"""A model that converts an attribute at its first call is compiled as it will be afterwards."""

import pytest
import torch
from torch import nn

import nbtune
from compiler.frontend import controller_of
from tests.models.support import assert_right, executor_for

pytestmark = pytest.mark.usefixtures("without_gradients")


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.rand(8)

    def forward(self, x):
        self.mean = self.mean.type_as(x)
        return (x - self.mean).tanh()


def remarks(fast):
    return [note for note in fast.report.notes if not note.startswith("The times are")]


def compiled(model, device, freeze):
    example, x = torch.randn(2, 4, 8, device=device).half()
    return nbtune.compile(model.eval(), example, freeze=freeze, strict=True, executor=executor_for(device)), x


def test_the_conversion_waits_for_the_users_call_and_is_no_part_of_the_plan(device, freeze):
    model = Centred()
    before = model.mean
    fast, x = compiled(model, device, freeze)
    programs = controller_of(fast).programs
    assert model.mean is before
    assert (fast.report.triton_kernels, fast.report.fallbacks, remarks(fast)) == (1, [], [])
    fast.refresh()
    assert model.mean is before
    fast(x)
    assert (model.mean.dtype, model.mean.device) == (x.dtype, x.device)
    assert_right(fast, model, x)
    assert controller_of(fast).programs == programs and remarks(fast) == []


@pytest.mark.parametrize(
    "change", [lambda model: model.mean.add_(1), lambda model: setattr(model, "mean", torch.ones(8))]
)
def test_a_change_before_the_first_call_takes_effect(device, change):
    model = Centred()
    fast, x = compiled(model, device, freeze=False)
    change(model)
    expected = (x - model.mean.to(x)).tanh()
    torch.testing.assert_close(fast(x), expected)


def test_what_is_kept_from_the_first_input_is_not_taken_from_the_example(freeze):
    class FromFirstInput(Centred):
        def forward(self, x):
            if self.mean.dtype != x.dtype:
                self.mean = x.mean(0)
            return x - self.mean

    fast, x = compiled(FromFirstInput(), "cpu", freeze)
    torch.testing.assert_close(fast(x), x - x.mean(0), atol=2e-3, rtol=2e-3)
