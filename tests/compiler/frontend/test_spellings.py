"""The way that arguments are passed makes no new kind of call, unless the model can tell."""

import functools

import pytest
import torch
from torch.testing import assert_close

from compiler.frontend.parameters import parameters_of
from compiler.frontend.spellings import Spellings
from tests.compiler.frontend.support import prepared

pytestmark = pytest.mark.usefixtures("without_gradients")


def subtract(a, b, **rest):
    return a - 2 * b


def wrapped(wrap):
    return functools.wraps(subtract)(wrap(subtract))


def assert_one_plan(controller, calls):
    assert controller.ledger.calls == {"compiled": calls, "eager": 0} and len(controller.ledger.events) == 1


@pytest.mark.parametrize("by_keyword", [False, True])
def test_all_spellings_share_a_plan(device, freeze, by_keyword):
    a, b = torch.randn(2, 4, device=device)
    args, kwargs = ((), {"b": b, "a": a}) if by_keyword else ((a, b), {})
    fast, controller = prepared(subtract, *args, kwargs=kwargs, freeze=freeze)
    for result in (fast(a, b), fast(a, b=b), fast(a=a, b=b), fast(b=b, a=a)):
        assert_close(result, subtract(a, b))
    assert_one_plan(controller, 4)
    with pytest.raises(TypeError, match="multiple values"):
        fast(a, b, a=a)


def listing(**kwargs):
    return list(kwargs)


@pytest.mark.parametrize(
    ("function", "order_is_free", "position_is_free"),
    [
        (subtract, True, True),
        (torch.no_grad()(subtract), True, True),
        (wrapped(lambda f: lambda a, *args, **kwargs: f(a, *args, **kwargs)), True, True),
        (wrapped(lambda f: lambda *args, **kwargs: f(*args, **kwargs) * kwargs.get("b", 1)), True, False),
        (wrapped(lambda f: lambda *args, **kwargs: f(*args, **kwargs) * len(args)), True, False),
        (wrapped(lambda f: lambda *args, **kwargs: f(0, *args, **kwargs)), True, False),
        (wrapped(lambda f: lambda *args, **kwargs: f(*args, *kwargs.values())), False, False),
        (wrapped(lambda f: lambda *args, **kwargs: (f(*args, **kwargs), listing(**kwargs))), False, False),
        (wrapped(lambda f: lambda *args, **kwargs: (f(*args, **kwargs), lambda: [*kwargs])), False, False),
        (lambda a, /, b, **kwargs: listing(**kwargs), False, True),
        (functools.partial(subtract), False, False),
    ],
)
def test_a_call_is_respelled_only_if_the_function_cannot_tell(function, order_is_free, position_is_free):
    respell = functools.partial(Spellings().respell, function)
    respell((1,), {"b": 2}), respell((1, 2), {"c": 3, "d": 4})
    assert (list(respell((1, 2), {"d": 4, "c": 3})[1]) == ["c", "d"]) == order_is_free
    assert respell((1, 2), {}) == (((1,), {"b": 2}) if position_is_free else ((1, 2), {}))


def test_a_function_that_is_reloaded_is_read_again():
    def function(a, b):
        return a - b

    spellings = Spellings()
    spellings.respell(function, (1, 2), {})
    assert spellings.respell(function, (), {"a": 1, "b": 2}) == ((1, 2), {})
    function.__code__ = (lambda b, a: a - b).__code__
    assert spellings.respell(function, (), {"a": 1, "b": 2}) == ((), {"a": 1, "b": 2})


def test_the_wrappers_of_transformers_leave_keyword_order_free():
    transformers = pytest.importorskip("transformers")
    for kind in (transformers.BertModel, transformers.LlamaForCausalLM):
        assert {"input_ids", "attention_mask"} <= parameters_of(kind.forward).unordered


def test_a_new_generator_is_the_same_kind_of_call(device, freeze):
    def noisy(x, generator):
        return x.sin() + torch.randn(x.shape, generator=generator, device=x.device)

    x, first = torch.randn(4, device=device), torch.Generator(device)
    state = first.get_state()
    fast, controller = prepared(noisy, x, first, freeze=freeze)
    for seed in range(12):
        ours, eagers = (torch.Generator(device).manual_seed(seed) for _ in range(2))
        assert_close(fast(x, ours), noisy(x, eagers))
        assert torch.equal(ours.get_state(), eagers.get_state())
    assert torch.equal(first.get_state(), state)
    assert_one_plan(controller, 12)
