"""The zoo's habits under a recipe, and what its optimizers are given and keep."""

from pathlib import Path

import pytest
import torch
from harness_tools import assert_resumes_exactly, assert_stack_matches_solo, header, write

from psgd_bench.runners.training.building import optimizer_arguments

HERE = Path(__file__).parent
PADDED = header("""
    from psgd_bench.suites import DatasetProblem
    class P(DatasetProblem):
        stackable = True
        def __init__(self, batch_size: int, fewest: int):
            self.batch_size, self.fewest = batch_size, fewest
        def dataset(self, split):
            x, y = torch.randint(8, (2, 32, 9))
            return list(zip(x, y.where(torch.arange(9) < torch.randint(self.fewest, 9, (32, 1)), -100)))
        def model(self):
            return torch.nn.Embedding(8, 8)
        def loss(self, model, batch):
            return torch.nn.functional.cross_entropy(model(batch[0]).mT, batch[1])
""")


@pytest.mark.parametrize("optimizer", ["adamw", "kron_newton", f"'{HERE}/optimizers.py:Hutchinson'"])
def test_accumulation_is_the_large_batch_also_where_a_part_has_no_labels(entry, run, tmp_path, optimizer):
    write(tmp_path / "p.py", PADDED)
    whole, parts = (
        run(entry("p.py:P", optimizer, f"fewest: 0, dtype: float64, {more}").trial({"lr": 0.1}, 0, "final"))[0].outcome
        for more in ("batch_size: 8", "batch_size: 1, recipe: {accumulate: 8}")
    )
    assert parts.score == pytest.approx(whole.score, rel=1e-9) and parts.gradients < 8 * whole.gradients


def test_a_stack_weighs_each_trials_own_batches(entry, run, tmp_path):
    write(tmp_path / "p.py", PADDED)
    made = entry("p.py:P", "adamw", "fewest: 1, batch_size: 2, dtype: float64, recipe: {accumulate: 3}")
    assert_stack_matches_solo(run, [made.trial({"lr": 0.1}, seed, "final") for seed in (0, 0, 1, 2)])


@pytest.mark.parametrize("name", ["SharpnessAware", "Polyak", "Hutchinson"])
def test_a_group_keeps_the_first_gradient_and_its_optimizer_keeps_its_convention(entry, run, name):
    def outcome(recipe):
        made = entry(f"{HERE}/models.py:Curve", f"'{HERE}/optimizers.py:{name}'", top=f"steps: 4\nrecipe: {recipe}")
        return run(made.trial({"lr": 0.1}, 0, "final"))[0].outcome

    plain, grouped = outcome("{}"), outcome("{groups: [{params: 4.bias, optimizer: sgd, momentum: 0}]}")
    assert (grouped.gradients, grouped.hvps) == (plain.gradients, plain.hvps)
    assert grouped.score == pytest.approx(plain.score, rel=0.1) and grouped.score != plain.score


@pytest.mark.parametrize("problem", ["Experts", "ChannelsLast"])
def test_muon_resumes_on_any_layout(entry, run, tmp_path, problem):
    assert_resumes_exactly(
        run, entry(f"{HERE}/models.py:{problem}", "muon").trial({"lr": 0.03}, 0, "final"), tmp_path, 3
    )


WRAPPER = header("""
    class Wraps(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            self.inner = torch.optim.AdamW(params, lr)
            super().__init__(self.inner.param_groups, {})
            self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]
            self.views = [p.data for p in self.param_groups[0]["params"]]
        def step(self):
            self.inner.step()
""")


def test_a_wrapper_has_its_real_state(entry, run, tmp_path):
    write(tmp_path / "o.py", WRAPPER)
    plain, wrapped = (
        run(entry("logistic_regression", name).trial({"lr": 0.1}, 0, "final"))[0].outcome.state_bytes
        for name in ("adamw", "'o.py:Wraps'")
    )
    assert wrapped == 1.5 * plain > 0


def test_classes_of_one_name_in_two_folders_are_each_called_their_own_way(entry, run, tmp_path):
    evaluations = []
    for folder, base in (("before", "Hutchinson"), ("after", "SharpnessAware")):
        source = (HERE / "optimizers.py").read_text()
        write(tmp_path / folder / "versions.py", f"{source}\nclass Mine({base}):\n    pass\n")
        named = write(tmp_path / folder / "named.py", "from versions import Mine\n")
        made = entry("rosenbrock", f"'{named}:Mine', lr: 1e-4", top="steps: 5")
        evaluations.append(run(made.trial({}, 0, "final"))[0].outcome.gradients)
    assert evaluations == [5, 10]


def test_text_stays_text_unless_the_argument_is_for_a_dtype():
    class Base:
        def __init__(self, params, inherited_dtype: torch.dtype | None = None, unknown_dtype=None): ...

    class Options(Base):
        def __init__(self, params, a_dtype: str, b_dtype="float32", kind=torch.float32, mode=None, **rest): ...

    given = dict.fromkeys(["a_dtype", "b_dtype", "mode", "kind", "inherited_dtype"], "float16")
    found = optimizer_arguments(Options, given | {"unknown_dtype": "torch.float16"}, 0)
    assert list(found.values()) == ["float16"] * 3 + [torch.float16] * 3
    with pytest.raises(ValueError, match=r"Write torch\.float16 for the dtype, or annotate it as str"):
        optimizer_arguments(Options, {"unknown_dtype": "float16"}, 0)
