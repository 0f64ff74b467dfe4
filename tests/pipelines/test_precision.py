"""`precision=`: narrow layers within an error that the user sets."""

import copy
import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nbtune
from compiler.engine import narrowing
from compiler.engine.bench import Bench, bench_machine
from compiler.frontend import controller_of
from compiler.fusion.spec import KernelSpec
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate, Choices
from compiler.narrow.distance import looks_like_noise
from compiler.narrow.formats import Format
from compiler.narrow.weights import NarrowWeight
from compiler.saved.runner import FileRunner
from tests.compiler.engine.support import Formula
from tests.models.support import executor_for
from tests.pipelines.language_models import decoder, prompts
from tests.support import Compiled

pytestmark = pytest.mark.usefixtures("without_gradients")
WIDTH = 128


class Block(nn.Module):
    def __init__(self, gated=False):
        super().__init__()
        self.norm, self.gated = nn.LayerNorm(WIDTH), gated
        self.query, self.key, self.up, self.gate, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(5))

    def forward(self, x):
        x = x + torch.cat([self.query(x)[..., :64], self.key(x)[..., 64:]], -1)
        hidden = self.norm(x)
        return self.down(F.silu(self.gate(hidden)) * self.up(hidden) if self.gated else F.gelu(self.up(hidden)))


@pytest.fixture
def untimed(monkeypatch):
    """Layers this small gain no time, so on a GPU too all that fit are narrowed."""
    monkeypatch.setattr(narrowing, "can_time", lambda machine: False)


def data(rows, device="cpu", dtype=torch.float32):
    return (torch.randn(2, rows // 2, WIDTH) if rows > 1 else torch.randn(1, WIDTH)).cumsum(-1).sin().to(device, dtype)


def error(got, wanted):
    return float((got.float() - wanted.float()).norm() / wanted.float().norm())


def formats(fast, graph=0):
    return {layer.name: layer.format for layer in fast.report.precision[graph].layers}


def narrow(model, x=None, precision="int8", **options):
    return nbtune.compile(model, x, freeze=True, strict=True, precision=precision, **options)


def specs(fast):
    return [step.spec for step in controller_of(fast).programs[0].executable.plan.call_steps]


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize(
    ("precision", "rows", "name", "bound"),
    [
        ("int8", 1, "int8 weights", 0.02),
        ("float8", 6, "float8 weights", 0.1),
        pytest.param("int4", 1, "int4 weights", 0.4, marks=pytest.mark.slow),
        ("int4", 20, "int4 weights", 0.4),
        ("int8", 80, "int8", 0.03),
        ("float8", 80, "float8", 0.14),
    ],
)
def test_each_format_runs_in_generated_kernels(device, untimed, precision, rows, name, bound, gated):
    model, x = Block(gated).eval().to(device, torch.bfloat16), data(rows, device, torch.bfloat16)
    fast = narrow(model, x, precision, max_error=bound, executor=executor_for(device), target="sm90")
    other, report = data(rows, device, torch.bfloat16), fast.report
    assert bound / 8 < error(fast(other), model(other)) < bound
    assert set(formats(fast).values()) == {name} and len(formats(fast)) == 3
    assert report.calls == {"compiled": 1, "eager": 0} and report.triton_kernels and not report.fallbacks
    assert not any("ATen" in note for note in report.notes)
    if rows == 1:
        assert {each.variant for each in report.kernels if each.sizes.get("k")} == {"gemv" + "_int4" * ("4" in name)}


def test_activations_are_narrowed_by_the_kernels_that_make_them():
    fast = narrow(Block().eval().bfloat16(), data(80, dtype=torch.bfloat16), "float8", max_error=0.2)
    makers = [each.op_names for each in specs(fast) if "narrow" in each.op_names]
    assert ["layer_norm" in names or "gelu" in names for names in makers] == [False, True, True]
    assert sum(each.multiplies_codes for each in specs(fast)) == 3


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_a_gelu_that_is_narrowed_loses_no_more_than_its_format_does(device, form):
    def codes(x, factors):
        return torch.ops.nbtune.narrow(F.gelu(x, approximate=form), factors, torch.float8_e4m3fn)

    x, factors = torch.linspace(-9, 9, 4096, device=device).bfloat16()[None], torch.full((1, 1), 32.0, device=device)
    compiled, exact = Compiled(codes, [x, factors], device), 32 * F.gelu(x.double(), approximate=form)
    ours, eager = ((each.double() - exact).abs() for each in (compiled(x, factors)[0], codes(x, factors)))
    assert ours.norm() < 1.01 * eager.norm() and (ours <= 0.07 * exact.abs() + 0.004).all()
    compiled.assert_generated()


@pytest.mark.parametrize("precision", ["float8", "int8"])
@pytest.mark.parametrize("factor", [1e-6, 1e4])
def test_later_outliers_never_saturate(device, untimed, precision, factor):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.ReLU(), nn.Linear(WIDTH, WIDTH, False)).eval().to(device)
    fast, x = narrow(model, data(80, device), precision, max_error=0.1, executor=executor_for(device)), data(80, device)
    x[0, 3] *= factor
    x[1, 5], x[1, 6, 0] = 0, torch.nan
    got, wanted = fast(x), model(x)
    assert 0 < error(got[0, 3], wanted[0, 3]) < 0.1 and error(got[0, 4], wanted[0, 4]) < 0.1
    assert not got[1, 5].any() and torch.equal(got.isnan(), wanted.isnan())


@pytest.mark.parametrize(
    ("precision", "rows"),
    [("int4", 1), pytest.param("int4", 2, marks=pytest.mark.slow), ("float8", 1), ("float8", 80), ("int8", 80)],
)
def test_the_tuner_can_check_their_other_candidates(device, untimed, precision, rows):
    fast = narrow(Block(True).eval().to(device).half(), data(rows, device, torch.half), precision, max_error=0.5)
    for spec in (KernelSpec.from_json(each.to_json()) for each in specs(fast)):
        bench, ranked = (
            Bench(spec, torch.device(device)),
            registry.suggestions(spec, bench_machine(torch.device(device)).device),
        )
        for candidate in {each.variant: each for each in reversed(ranked)}.values():
            bench.load(candidate)()
            bench.check_again()
    assert any(each.widens_weights or each.multiplies_codes for each in specs(fast))


@pytest.mark.parametrize("rows", [1, 2])
def test_an_int4_gemv_may_loop_over_its_rows(device, untimed, rows):
    fast = narrow(Block(True).eval().to(device).bfloat16(), data(rows, device, torch.bfloat16), "int4", max_error=0.5)
    gemvs = [each for each in specs(fast) if each.widens_weights]
    for spec in gemvs:
        knobs = {"block_n": 4, "block_k": 128, "warps": 1, "turns": 4, "early": 1}
        Bench(spec, torch.device(device)).load(Candidate.of("gemv_int4", **knobs))
    assert len(gemvs) >= 3


class Uneven(nn.Module):
    """Its answer is nearly all from one branch."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.faint = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.loud(x) + 0.1 * self.quiet(x.flip(-1)) + 0.01 * self.faint(x.roll(1, -1))


def test_the_layers_that_cost_least_error_are_narrowed_first():
    model, x = Uneven().eval(), data(8)
    fast = narrow(model, x, "int4", max_error=0.0065)
    assert formats(fast) == {"loud": "int8 weights", "quiet": "int8 weights", "faint": "int4 weights"}
    assert formats(narrow(model, x, "float8", max_error=0.01)) == {"loud": "float32"} | dict.fromkeys(
        ("quiet", "faint"), "float8 weights"
    )
    [chosen] = fast.report.precision
    assert chosen.chosen.error == pytest.approx(error(fast(x), model(x)), rel=0.01) and len(chosen.tried) > 3
    assert "Precision" in str(fast.report) and "int4 weights" in (card := fast.report._repr_html_()) and "<img" in card
    assert json.loads(json.dumps(fast.report.to_dict()))["precision"][0]["layers"][0]["name"] == "loud"


def test_where_nothing_fits_it_stays_exact_and_says_so():
    fast = narrow(model := Uneven().eval(), x := data(8), "float8", max_error=1e-5)
    assert error(fast(x), model(x)) < 1e-6 and set(formats(fast).values()) == {"float32"}
    assert "The model stays at full precision, since no layer fits within max_error=1e-05." in fast.report.notes


def test_a_layer_that_gains_no_time_stays(monkeypatch):
    def time_layers(options, *rest):
        return {(layer, each): 5.0 if each and layer.name == "quiet" else 10.0 for layer, each in options}

    monkeypatch.setattr(narrowing, "can_time", lambda machine: True)
    monkeypatch.setattr(narrowing, "time_layers", time_layers)
    fast = narrow(Uneven().eval(), data(8))
    assert formats(fast) == {"loud": "float32", "quiet": "int8 weights", "faint": "float32"}
    assert [each.ms for each in fast.report.precision[0].tried] == [0.03, 0.025]


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "rows"), [("int8", 1), ("int4", 1), ("float8", 4096)])
def test_large_layers_are_timed_and_gain(precision, rows):
    model = nn.Sequential(nn.LayerNorm(4096), nn.Linear(4096, 8192)).eval().to("cuda", torch.bfloat16)
    fast = narrow(model, x := torch.randn(rows, 4096, device="cuda").bfloat16(), precision, max_error=0.3)
    [layer] = fast.report.precision[0].layers
    assert layer.format.startswith(precision) and layer.time_us < layer.full_us and error(fast(x), model(x)) < 0.3


def test_constant_and_random_examples_are_no_evidence():
    fast = narrow(model := Uneven().eval(), torch.ones(8, WIDTH))
    assert not fast.report.precision and any("constant inputs are no evidence" in note for note in fast.report.notes)
    x = data(8).flatten(0, 1)
    assert 1e-4 < error(fast(x), model(x)) < 0.05 and len(formats(fast)) == 3
    assert any("random numbers" in note for note in narrow(model, torch.randn(64, WIDTH)).report.notes)
    assert looks_like_noise([torch.rand(5000)]) and looks_like_noise([torch.randint(50000, (1, 512))])
    assert not looks_like_noise([data(80)]) and not looks_like_noise([torch.randint(1, 200, (512,)) ** 2])


@pytest.mark.parametrize("rows", [6, 80])
def test_new_weights_are_narrowed_again(device, untimed, rows):
    model, x = Block().eval().to(device), data(rows, device)
    fast = narrow(model, x)
    for assign in (False, True):
        model.load_state_dict(copy.deepcopy(Block().to(device).state_dict()), assign=assign)
        assert 1e-4 < error(fast(x), model(x)) < 0.05
    model.key.weight.data.mul_(3)
    fast.refresh()
    assert error(fast(x), model(x)) < 0.05 and fast.report.calls["eager"] == 0


def test_all_sizes_share_one_narrow_copy():
    model = Block().eval()
    fast = narrow(model, data(4), up_to=data(24))
    assert all(1e-4 < error(fast(x), model(x)) < 0.05 for x in map(data, (4, 10, 24)))
    assert len(fast.report.precision) > 1 and len(controller_of(fast).settings.precision.weights) == 4


def test_generation_has_narrow_steps_that_follow_the_weights(device, untimed):
    model, prompt = decoder("llama").eval().to(device), prompts(device)
    fast, options = narrow(model), {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):
        ours, theirs = (each.generate(**prompt, **options).logits[1] for each in (fast, model))
        assert 1e-4 < error(ours, theirs) < 0.05
        model.lm_head.weight.mul_(2)
    assert fast.report.calls == {"compiled": 6, "eager": 0}
    assert all(each.chosen.narrow_layers and 0 < each.chosen.divergence < 0.01 for each in fast.report.precision)
    assert len(fast.report.precision) > 1 and "nats" in str(fast.report)


def test_the_config_keeps_the_formats_and_a_colleague_checks_them(tmp_path, monkeypatch):
    model, x, path = Uneven().eval(), data(8), tmp_path / "tuned.json"
    options = {"freeze": True, "strict": True, "config": path, "precision": "float8", "max_error": 0.01}
    monkeypatch.setattr("autotune.measure.speedup.Comparison.favours_eager", False)
    tuned = nbtune.autotune(model, x, trials=1, **options)
    [entry] = json.loads(path.read_text())["devices"][0]["graphs"]
    assert entry["formats"] == {"precision": "float8", "max_error": 0.01, "layers": ["", *["float8 weights"] * 2]}
    fast = nbtune.compile(model, x, **options)
    assert formats(fast) == formats(tuned) and len(fast.report.precision[0].tried) == 1
    assert fast.report.config_match == "exact"
    model.quiet.weight.mul_(100)
    fast = nbtune.compile(model, x, **options)
    assert formats(fast)["quiet"] == "float32" and any("chosen again" in note for note in fast.report.notes)
    assert error(nbtune.compile(model, x, freeze=True, strict=True, config=path)(x), model(x)) < 1e-6


@pytest.mark.parametrize(
    ("precision", "rows", "largest"),
    [
        ("int8", 6, None),
        ("int4", 20, None),
        pytest.param("int4", 1, None, marks=pytest.mark.slow),
        ("float8", 80, None),
        ("int8", 4, 100),
    ],
)
def test_a_saved_model_stores_only_the_narrow_weights(device, untimed, tmp_path, precision, rows, largest):
    model, x = Block().eval().to(device), data(rows, device)
    fast = narrow(model, x, precision, max_error=0.3, up_to=largest and data(largest, device))
    fast.save(path := tmp_path / "net.nbt")
    assert path.stat().st_size < 4 * WIDTH**2 * (0.5 if precision == "int4" else 1) + 24_000
    loaded = nbtune.load(path, strict=True, executor=executor_for(device))
    assert error(loaded(x), fast(x)) < 0.2 * error(fast(x), model(x)) and loaded.report.triton_kernels
    x = data(90 if largest else rows, device)
    assert error(loaded(x), model(x)) < 0.3


def test_a_file_with_no_narrow_layer_must_be_exact(tmp_path, monkeypatch):
    fast, call = narrow(nn.LayerNorm(WIDTH).eval(), data(6), max_error=0.3), FileRunner.__call__
    monkeypatch.setattr(FileRunner, "__call__", lambda *args: [1.01 * each for each in call(*args)])
    with pytest.raises(nbtune.NbtuneError, match="differs from eager"):
        fast.save(tmp_path / "net.nbt")


@pytest.mark.parametrize(
    ("precision", "shape", "name"), [("int8", (2, 3), "int8 weights"), ("float8", (2, 2, 41), "float8")]
)
def test_a_layer_whose_input_is_a_slice_is_narrowed_too(device, untimed, tmp_path, precision, shape, name):
    layer = nn.Linear(WIDTH, WIDTH).eval().to(device)
    x = data(math.prod(shape), device).view(*shape, WIDTH)
    model = Formula(lambda self, x: self.layer(x[..., 1:, :]), layer=layer).eval()
    fast = narrow(model, x, precision, max_error=0.1, executor=executor_for(device))
    assert formats(fast) == {"layer": name} and 0 < error(fast(-x), model(-x)) < 0.1 and fast.report.triton_kernels
    fast.save(path := tmp_path / "net.nbt")
    assert path.stat().st_size < 2 * WIDTH**2 and error(nbtune.load(path, strict=True)(x), fast(x)) < 1e-3


@pytest.mark.parametrize(("variant", "texts", "copies"), [("library", 44, 0), ("library", 41, 1), (None, 41, None)])
def test_narrow_projections_that_are_joined_write_into_one_buffer(device, untimed, monkeypatch, variant, texts, copies):
    def attend(self, image, text):
        pairs = zip(self.image, self.text, strict=True)
        joined = [torch.cat([one(image)[:, None], other(text)[:, None]], 2) for one, other in pairs]
        return F.scaled_dot_product_attention(*joined)

    monkeypatch.setattr("compiler.kernels.anchors.row_blocks._FLOPS_PER_CALL", 0)
    layers = {name: nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)) for name in ("image", "text")}
    model = Formula(attend, **layers).eval().to(device, torch.bfloat16)
    inputs = tuple(data(2 * rows, device, torch.bfloat16) for rows in (48, texts))
    fast = narrow(model, inputs, "float8", max_error=0.2, executor=executor_for(device))
    [program] = controller_of(fast).programs
    if variant:
        plan = program.assemble(Choices(pick=lambda spec: Candidate.of(variant) if spec.multiplies_codes else None))
        program.install(plan)
        assert (plan.triton_kernels, plan.library_calls) == (3 + copies, 4 - copies) and not plan.fallbacks
    assert set(formats(fast).values()) == {"float8"} and not any("cat" in each.op_names for each in specs(fast))
    assert 0 < error(fast(-inputs[0], inputs[1]), model(-inputs[0], inputs[1])) < 0.2


def test_int4_rounds_to_the_nearest_code():
    matrix = torch.randn(4, 256)
    weight = NarrowWeight.of(matrix, Format("int4"))
    gaps = (torch.ops.nbtune.unpack_int4(weight.codes, weight.scales, torch.float32) - matrix).view(4, 2, 128).abs()
    steps = gaps / weight.scales.abs()[..., None]
    assert steps.max() <= 1 and (steps <= 0.501).float().mean() > 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8", "freeze": True}, "Unknown precision 'fp8'. Use one of: float8, int8, int4."),
        ({"precision": "int8"}, "needs freeze=True"),
        ({"max_error": 0.1}, "Add precision="),
        ({"precision": "int8", "freeze": True, "max_error": -1}, "above 0"),
        ({"precision": "float8", "freeze": True, "target": "sm80"}, 'has no float8. Use precision="int8" or "int4"'),
    ],
)
def test_bad_requests_say_their_cure(options, message):
    with pytest.raises(nbtune.NbtuneError, match=message):
        nbtune.compile(Uneven(), **options)


def test_a_model_that_cannot_be_narrowed_says_why():
    fast = narrow(nn.Conv2d(3, 3, 1).eval(), torch.randn(1, 3, 4, 4))
    assert any("it has no linear layer" in note for note in fast.report.notes)
    with torch.enable_grad():
        (fast := narrow(Uneven()))(data(8)).sum().backward()
    assert "The model stays at full precision, since it is being trained." in fast.report.notes
