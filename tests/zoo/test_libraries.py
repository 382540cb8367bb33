"""Every optimizer of these libraries that trains in a plain loop trains here, to the same score."""

import copy
import importlib
import inspect
from pathlib import Path

import pytest
import torch
from zoo import optimizers

from psgd_bench.runners.training.building import (
    Stream,
    make_model,
    make_problem,
    seed_batch,
    seed_everything,
    stream_seed,
)
from psgd_bench.suites import SuiteError

HERE, STEPS = Path(__file__).parent, 24
HEAVYBALL = "SGD AdamW NAdam AdEMAMix RMSprop SFAdamW ADOPT Muon MuonAdamW LaProp SOAP KLSOAP PSGDKron PSGDLRA Scion"
# What their constructors or steps can't do without.
OPTIONS = {"Ranger21": {"num_iterations": STEPS}, "BSAM": {"num_data": 48}}
OPTIONS |= {name: {"base_optimizer": torch.optim.SGD} for name in ("SAM", "FriendlySAM", "LookSAM")}
OPTIONS |= {"SaRA": {"threshold": 0.1, "lr": 0.01}}
PROBLEMS = {
    "torch.optim:Muon": "Matrices",
    "pytorch_optimizer:SpectralSphere": "Matrices",
    "torch.optim:SparseAdam": "Sparse",
}
ROUTED = ("AdaGO", "AdaMuon", "Muon", "MuonClip", "NorMuon")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def classes(module):
    members = vars(importlib.import_module(module)).items()
    found = [name for name, x in members if inspect.isclass(x) and issubclass(x, torch.optim.Optimizer)]
    return [f"{module}:{name}" for name in found if name != "Optimizer"]


def grouped(cls, model):
    if not (cls.__module__.startswith("pytorch_optimizer") and cls.__name__ in ROUTED):
        return list(model.parameters())
    hidden = [p for p in model.parameters() if p.ndim == 2][:-1]
    rest = [p for p in model.parameters() if all(p is not other for other in hidden)]
    return [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False}]


def plain_loops(cls, options, problem):
    """The score after each of the loops that people write, where that trains. Its noise is seeded as in a trial."""
    takes_model = next(iter(inspect.signature(cls).parameters)) == "model"
    for with_graph, gradient_first, with_closure in [(0, 1, 0), (1, 1, 0), (0, 0, 1), (0, 1, 1)]:
        model = make_model(problem, 0)
        start, generator = copy.deepcopy(model), torch.Generator().manual_seed(stream_seed(0, Stream.BATCHES))
        try:
            seed_everything(noise := stream_seed(0, Stream.NOISE))
            optimizer = cls(model if takes_model else grouped(cls, model), **options)
            getattr(optimizer, "train", lambda: None)()
            calls = 0
            for step in range(STEPS):
                seed_batch(0, step)
                torch.manual_seed(noise + 2 * calls)

                @torch.enable_grad()
                def closure(batch=problem.batch(step, generator), model=model, with_graph=with_graph):  # noqa: B008
                    nonlocal calls
                    model.zero_grad()
                    (loss := problem.loss(model, batch)).backward(create_graph=bool(with_graph))
                    calls += 1
                    torch.manual_seed(noise + 2 * calls + 1)
                    return loss

                if gradient_first:
                    closure()
                optimizer.step(*[closure] * with_closure)
            getattr(optimizer, "eval", lambda: None)()
        except Exception:
            continue
        before, after = (problem.evaluate(x.eval())["val_loss"].item() for x in (start, model))
        if after == after != before:
            yield after


@pytest.mark.parametrize(
    "reference",
    [*classes("torch.optim"), *classes("pytorch_optimizer"), *(f"heavyball:{name}" for name in HEAVYBALL.split())],
)
def test_it_trains_as_in_a_plain_loop(entry, run, reference):
    module, name = reference.split(":")
    if name in optimizers.WRAPPERS:
        with pytest.raises(SuiteError, match="Name a function of your own"):
            entry("rosenbrock", f"'{reference}'")
    if module == "pytorch_optimizer" and name in optimizers.BY_FUNCTION:
        module, reference = optimizers.__name__, f"{HERE}/optimizers.py:{name}"
    cls, options = getattr(importlib.import_module(module), name), OPTIONS.get(name, {})
    problem = f"{HERE}/models.py:{PROBLEMS.get(reference, 'Curve')}"
    # HeavyBall compiles its steps, which takes minutes and changes only the rounding.
    with torch.compiler.set_stance("force_eager"):
        scores = list(plain_loops(cls, options, make_problem(problem, {}, "float32", "cpu", HERE)))
        if not scores:
            pytest.skip(f"{reference} doesn't train in a plain loop over model.parameters()")
        written = "".join(f", {key}: {'torch.optim:SGD' if x is torch.optim.SGD else x}" for key, x in options.items())
        made = entry(problem, f"'{reference}', tune: false{written}", top=f"steps: {STEPS}")
        outcome = run(made.trial({}, 0, "final", with_curve=False))[0].outcome
    assert any(outcome.score == pytest.approx(score, rel=1e-5) for score in scores), (outcome.score, scores)
    assert outcome.state_bytes > 0 or name not in optimizers.WRAPPERS
