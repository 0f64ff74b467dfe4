"""Compiling changes nothing of the user's, and one call acts once."""

import gc
import queue
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import nbtune


def test_array_argument_is_written_once(compiled_on_cpu):
    model = nn.Linear(4, 2).eval()

    def predict(image):
        return model(torch.from_numpy(image).div_(255))

    mine = np.full((1, 4), 200, np.float32)
    compiled_on_cpu(predict, mine, may_run_eagerly=True)
    assert (mine == 200).all()
    assert_close(compiled_on_cpu(predict, may_run_eagerly=True)(mine.copy()), predict(mine.copy()))


def test_iterator_argument_is_read_once(compiled_on_cpu):
    model, batches = nn.Linear(4, 2).eval(), [torch.ones(1, 4)] * 3

    def total(items):
        return sum((model(item).sum() for item in items), torch.zeros(()))

    assert_close(compiled_on_cpu(total, may_run_eagerly=True)(iter(batches)), total(iter(batches)))


def test_effects_happen_once(compiled_on_cpu):
    """On an array, a queue, an iterator and a class attribute."""

    class Net(nn.Linear):
        calls = 0

        def forward(self, x):
            self.seen += 1
            self.out.put(next(self.schedule))
            type(self).calls += 1
            return super().forward(x)

    model = Net(4, 4).eval()
    model.seen, model.out, model.schedule = np.zeros(1), queue.Queue(), iter(range(10**6))
    compiled_on_cpu(model, may_run_eagerly=True)(torch.randn(2, 4))
    assert [int(model.seen[0]), model.out.qsize(), next(model.schedule), Net.calls] == [1, 1, 1, 1]


def test_profiling_leaves_no_trace_of_its_repeats():
    counts = np.zeros(1)

    def tally(x):
        counts[0] += 1
        return x * 2

    nbtune.profile(tally, torch.ones(3))
    assert counts[0] <= 1


def test_data_is_assigned_in_forward(compiled_on_cpu):
    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            self.mean.data = 0.5 * self.mean.data + 0.5 * x.mean(0)
            return x - self.mean

    x, model, twin = torch.ones(2, 4), Smoother().eval(), Smoother().eval()
    fast = compiled_on_cpu(model, x, may_run_eagerly=True)
    assert_close(model.mean, twin.mean)
    for _ in range(4):
        assert_close(fast(x), twin(x))


@pytest.mark.parametrize(
    ("make_generator", "freeze"),
    [(lambda: random.Random(0), False), (lambda: np.random.default_rng(1), True)],
    ids=["python-guarded", "numpy-frozen"],
)
def test_own_generator_keeps_branching(compiled_on_cpu, make_generator, freeze):
    class Flip(nn.Module):
        def forward(self, x):
            return x.flip(0) if self.generator.random() < 0.1 else x * 1

    model, x = Flip().eval(), torch.arange(3.0)
    model.generator = make_generator()
    fast = compiled_on_cpu(model, x, freeze=freeze, may_run_eagerly=True)
    assert 5 < sum(int(fast(x)[0]) == 2 for _ in range(300)) < 70


def test_step_with_momentum_follows_eager(compiled_on_cpu):
    def train(wrap):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        run = wrap(step)
        for _ in range(4):
            run(x)
        return model.state_dict()

    assert_close(train(compiled_on_cpu), train(lambda step: step))


def test_moving_a_model_frees_its_old_weights(compiled_on_cpu):
    model = nn.Linear(256, 256).eval()
    old, fast = StorageWeakRef(model.weight.untyped_storage()), compiled_on_cpu(model, torch.randn(2, 256))
    fast.to(torch.bfloat16)
    gc.collect()
    assert old.expired()
