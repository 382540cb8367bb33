"""A recipe gives what a hand-written loop gives."""

import math

import pytest
import torch
from harness_tools import TOKENS, assert_resumes_exactly, assert_stack_matches_solo, header, write
from torch.nn.utils import clip_grad_norm_

import psgd
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.training.building import Stream, make_model, make_problem, stream_seed

STEPS, CLIP, LR = 6, 0.2, 0.05
RECIPE = f"""
steps: {STEPS}
schedule: linear
warmup: 34%
recipe: {{clip: {CLIP}, accumulate: 2, groups: [{{params: [norm, bias], weight_decay: 0, lr_scale: 0.5}}]}}
"""
MIXED = "recipe: {groups: [{params: [embedding, 4.w*], optimizer: adamw, lr_scale: 0.3}]}"
FACTORS = [0.5, 1, 1, 0.75, 0.5, 0.25]
NOISE = {"seed": stream_seed(0, Stream.NOISE)}
OWN = header("""
    import psgd
    class Clips(psgd.KronWhiten):
        def step(self, closure=None):
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.2)
            return super().step(closure).item()
    class Halves(psgd.KronWhiten):
        def step(self, closure=None):
            return super().step(lambda: closure() / 2)
    class Shrinks(psgd.KronWhiten):
        def step(self, closure):
            for p in self.param_groups[0]["params"]:
                p.data *= 0.9
            return super().step(closure)
    class KeepsItsDecay(torch.optim.SGD):
        def __init__(self, params, lr=0.1, weight_decay=0.0):
            super().__init__(params, lr)
            del self.defaults["weight_decay"]
            self.decay = weight_decay
        def step(self):
            for group in self.param_groups:
                group["weight_decay"] = self.decay
            super().step()
    class ReadsItsDefaults(KeepsItsDecay):
        def __init__(self, params, lr=0.1, weight_decay=0.0):
            super().__init__(params, lr, weight_decay)
            self.defaults["weight_decay"] = weight_decay
    class FirstGroupOnly(torch.optim.SGD):
        def step(self):
            for p in (p for group in self.param_groups[1:] for p in group["params"]):
                p.grad = None
            super().step()
    class Original:
        def __init__(self, params, lr_params=0.1):
            self.params, self.lr_params = list(params), lr_params
        @torch.no_grad()
        def step(self, closure):
            with torch.enable_grad():
                gradients = torch.autograd.grad(closure(), self.params)
            for p, g in zip(self.params, gradients):
                p -= self.lr_params * g
    class ByRole(torch.optim.SGD):
        def __init__(self, params, parameter_roles, lr=0.1):
            super().__init__(parameter_roles["hidden"] + parameter_roles["head"], lr)
""")


@pytest.fixture
def both(entry, run, tmp_path):
    """The harness's result, and the score of a plain loop over make(parameters by name)."""
    write(tmp_path / "t.py", TOKENS), write(tmp_path / "o.py", OWN)

    def both(optimizer, make, top=RECIPE, dtype="float64", step=None):
        made = entry("t.py:Tokens", f"{optimizer}, lr: {LR}", f"dtype: {dtype}", top)
        problem = make_problem("t.py:Tokens", {}, dtype, "cpu", tmp_path)
        model, generator = make_model(problem, 0), torch.Generator().manual_seed(stream_seed(0, Stream.BATCHES))
        optimizers = make(dict(model.named_parameters()))
        rates = [(group, group["lr"]) for each in optimizers for group in each.param_groups]
        for factor in FACTORS if "schedule" in top else [1] * STEPS:
            for group, rate in rates:
                group["lr"] = rate * factor
            model.zero_grad()
            batches = [problem.batch(0, generator) for _ in range(2 if "accumulate" in top else 1)]
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in top):
                loss = sum(problem.loss(model, batch) for batch in batches) / len(batches)
            if step:
                step(optimizers[0], model, lambda batch=batches[0]: problem.loss(model, batch))
                continue
            for p, g in zip(model.parameters(), torch.autograd.grad(loss, model.parameters(), create_graph=True)):
                p.grad = g.clone() if any(isinstance(x, psgd.KronNewton) for x in optimizers) else g.detach()
            assert clip_grad_norm_(model.parameters(), CLIP if "clip" in top else math.inf) > CLIP
            for each in optimizers:
                each.step()
        return run(made.trial({}, 0, "final"))[0].outcome, problem.evaluate(model)["loss"].item()

    return both


def groups(named, without=()):
    vectors = [p for p in named.values() if p.ndim == 1]
    rest = [p for name, p in named.items() if p.ndim > 1 and name not in without]
    return [{"params": rest}, {"params": vectors, "weight_decay": 0, "lr": LR / 2}]


def preset(name):
    return OPTIMIZERS[name].preset | {"lr": LR, "weight_decay": 0.3}


BY_HAND = {
    "adamw": lambda params: torch.optim.AdamW(params, **preset("adamw")),
    "sgd": lambda params: torch.optim.SGD(params, **preset("sgd")),
    "kron_whiten": lambda params: psgd.KronWhiten(params, **preset("kron_whiten"), **NOISE),
    "kron_newton": lambda params: psgd.KronNewton(params, **preset("kron_newton"), **NOISE),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_clipping_accumulation_and_groups(both, name):
    outcome, expected = both(f"{name}, weight_decay: 0.3", lambda named: [BY_HAND[name](groups(named))])
    assert outcome.score == pytest.approx(expected, rel=1e-10)
    assert (outcome.gradients, outcome.hvps) == (2 * STEPS, 2 * STEPS * (name == "kron_newton"))


@pytest.mark.parametrize("name", BY_HAND)
def test_a_group_with_its_own_optimizer(both, name):
    def make(named):
        outer = ("0.weight", "4.weight")
        adamw = torch.optim.AdamW([named[key] for key in outer], 0.3 * LR, weight_decay=0)
        return [BY_HAND[name](groups(named, outer)), adamw]

    outcome, expected = both(f"{name}, weight_decay: 0.3, {MIXED}", make)
    assert outcome.score == pytest.approx(expected, rel=1e-10)


def test_clipping_leaves_finite_differences_their_curvature(both):
    exact, differences = (
        both(f"kron_newton, {MIXED}, exact_hessian_vector_product: {flag}", lambda named: [])[0].score
        for flag in ("true", "false")
    )
    assert differences == pytest.approx(exact, rel=1e-5) and differences != exact


def test_autocast(both):
    top = f"steps: {STEPS}\nrecipe: {{autocast: bfloat16}}"
    outcome, expected = both("sgd, momentum: 0", lambda named: [torch.optim.SGD(named.values(), LR)], top, "float32")
    assert (
        outcome.score == expected != both("sgd, momentum: 0", lambda named: [], f"steps: {STEPS}", "float32")[0].score
    )


@pytest.mark.parametrize("name", ["KeepsItsDecay", "ReadsItsDefaults", "FirstGroupOnly"])
def test_groups_hold_for_a_class_that_would_ignore_them(both, name):
    outcome, expected = both(
        f"'o.py:{name}', weight_decay: 0.3", lambda n: [torch.optim.SGD(groups(n), LR, weight_decay=0.3)]
    )
    assert outcome.score == pytest.approx(expected, rel=1e-10)


def test_a_class_like_the_original_is_clipped(both):
    top = RECIPE.partition(", groups")[0] + "}"
    outcome, expected = both("'o.py:Original'", lambda named: [torch.optim.SGD(named.values(), LR)], top)
    assert outcome.score == pytest.approx(expected, rel=1e-10)


def test_an_optimizer_gets_the_parameter_roles(both):
    outcome, expected = both(
        "'o.py:ByRole'", lambda n: [torch.optim.SGD([n["2.weight"], n["4.weight"]], LR)], f"steps: {STEPS}"
    )
    assert outcome.score == pytest.approx(expected, rel=1e-10)


def clips(optimizer, model, loss):
    loss().backward()
    clip_grad_norm_(model.parameters(), CLIP)
    optimizer.step()


def shrinks(optimizer, model, loss):
    for p in model.parameters():
        p.data *= 0.9
    optimizer.step(loss)


@pytest.mark.parametrize(
    ("name", "step"),
    [("Clips", clips), ("Shrinks", shrinks), ("Halves", lambda optimizer, _, loss: optimizer.step(lambda: loss() / 2))],
)
def test_a_subclass_steps_as_in_its_authors_loop(both, name, step):
    def make(named):
        return [psgd.KronWhiten(named.values(), lr=LR, preconditioner_init_scale=1, **NOISE)]

    outcome, expected = both(f"'o.py:{name}', preconditioner_init_scale: 1", make, f"steps: {STEPS}", step=step)
    assert outcome.score == pytest.approx(expected, rel=1e-10) and outcome.gradients == STEPS


@pytest.mark.parametrize("mixed", ["label: plain", MIXED])
@pytest.mark.parametrize("name", [*BY_HAND, "lra_whiten", "apollo", "kron_newton, exact_hessian_vector_product: false"])
def test_a_stack_follows_the_recipe(entry, run, tmp_path, name, mixed):
    write(tmp_path / "t.py", TOKENS)
    made = entry("t.py:Tokens", f"{name}, {mixed}", "dtype: float64", RECIPE)
    settings = [({"lr": 0.01 * (i + 1), "weight_decay": 0.1 * (i + 1)}, i % 2) for i in range(3)]
    assert_stack_matches_solo(run, [made.trial(setting, seed, "final") for setting, seed in settings])


@pytest.mark.parametrize("name", ["kron_newton", "muon", "soap", "schedule_free_adamw"])
def test_combined_optimizers_resume_exactly(entry, run, tmp_path, name):
    write(tmp_path / "t.py", TOKENS)
    trial = entry("t.py:Tokens", f"{name}, {MIXED}", top=RECIPE).trial({"lr": 0.03}, 0, "final")
    assert_resumes_exactly(run, trial, tmp_path, after=3)
