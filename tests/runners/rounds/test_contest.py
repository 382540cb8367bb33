"""Whole contests in this process, with outcomes that a formula gives in place of training."""

import json
import math
import random
import re
from collections import Counter

import pytest
from contest_tools import ended, miss, noise

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.analysis.tuning import best_so_far
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.ranking import rankings
from psgd_bench.runners.rounds.preview import preview
from psgd_bench.suites import SuiteError
from psgd_bench.suites.data.labelled import load_labelled


def test_looking_ahead_changes_no_round_and_parts_no_stack(contest):
    def rounds(order):
        *_, running = contest("tuning: {budget: 16, repeats: 2}\noptimizers: [adamw, sgd]")
        outcomes, found, early = {}, [], []
        for round_ in running.tuning_rounds(outcomes):
            trials = [trial for _, trial in round_.wanted]
            found.append([trial.key for trial in trials])
            assert sorted(trial.key for given in early for _, trial in given) in ([], sorted(found[-1]))
            early = []
            for trial in order.sample(trials, len(trials)) if order else trials:
                outcomes[trial.key] = ended(trial, 1 + miss(trial))
                early += filter(None, [round_.ahead()] if order else [])
            sizes.extend(Counter(trial.optimizer for _, trial in given) for given in early)
        return found

    sizes = []
    assert rounds(random.Random(0)) == rounds(None)
    assert sorted(item for size in sizes for item in size.items()) == [("adamw", 6)] * 3 + [("sgd", 6)] * 3


def test_a_budget_covers_what_the_suite_leaves_open(held):
    summary, results = held(
        """
        tuning: {budget: 10}
        optimizers:
        - adamw
        - {name: adamw, label: part, betas.1: 0.95, weight_decay: 0.1, tune: {warmup: [1%, 20%]}}
        - {name: adamw, label: narrow, tune: {betas.0: {linear: [0.5, 0.6]}}}
        - {name: kron_whiten, sweep: {momentum: [0.5]}, lr: 0.1}
        - {name: kron_whiten, label: untuned, tune: false}
        - {name: "torch.optim:RMSprop", tune: {alpha: {linear: [0.5, 0.9]}}}
        """,
        lambda trial: ended(trial, 1 + miss(trial) - trial.warmup / 100),
    )
    assert {label: set(tuned) for label, tuned in summary.tuned.items()} == {
        "adamw": {"lr", "betas.0", "betas.1", "weight_decay"},
        "part": {"lr", "betas.0", "warmup"},
        "narrow": {"lr", "betas.0", "betas.1", "weight_decay"},
        "kron_whiten[momentum=0.5]": {"lr_preconditioner", "weight_decay", "whiten_grad"},
        "untuned": set(),
        "RMSprop": {"lr", "alpha", "momentum", "weight_decay"},
    }
    assert Counter(summary.tuning_trials) == {10: 5, 0: 1} and summary.params["untuned"]["lr"] == 0.001
    assert "unequal tuning budgets: from 0 to 10 trials" in " ".join(summary.warnings["adamw"])
    trials = results.trials().groupby("optimizer")
    assert all(0.5 <= params["betas"][0] <= 0.6 for params in trials.get_group("narrow").params)
    assert {params["betas"][1] for params in trials.get_group("part").params} == {0.95}
    assert {params["warmup"] for params in trials.get_group("part").problem_params} == {3, 60}
    assert summary.setting["part"]["warmup"] == 60 and "warmup" not in summary.params["part"]
    assert "in 10 trials; nothing of untuned." in results.compare("adamw", "untuned").tuning[0]


def test_repeats_search_apart_share_the_seeds_and_tell_of_luck(held):
    def outcome_of(trial):
        if trial.optimizer == "sgd":
            return ended(trial, 2.0)
        is_unlucky = trial.seed == 12_000  # Its search ends where the final seeds do badly.
        is_far = trial.options["lr"] > 0.03
        return ended(trial, 1 + miss(trial, 0.2 if is_unlucky else 0.01) if trial.is_tuning else 2.1 if is_far else 1)

    text = "tuning: {budget: 8, repeats: 3}\nseeds: 12\noptimizers: [adamw, {name: sgd, tune: false}]"
    summary, results = held(text, outcome_of)
    trials = results.trials().query("optimizer == 'adamw'")
    assert Counter(trials.query("phase == 'tune'").seed) == {
        first + extra: count for first in (10_000, 11_000, 12_000) for extra, count in enumerate((6, 2))
    }
    rates = [params["lr"] for params in trials.query("phase == 'final'").params]
    assert rates == rates[:3] * 4 and rates[2] > 0.03 > rates[0]
    assert "in 1 of 3 repeats, sgd leads adamw" in " ".join(summary.warnings["adamw"])


def test_an_invalid_point_is_left_out_and_a_failed_search_has_no_setting(held):
    summary, results = held(
        """
        reference: adam
        optimizers:
        - {name: sgd, lr: 0.1, tune: {nesterov: [true, false], momentum: [0, 0.9]}}
        - adam
        """,
        lambda trial: ended(trial, 1 - trial.options["momentum"] if trial.optimizer == "sgd" else None),
    )
    warnings = " ".join(summary.warnings["sgd"])
    assert summary.tuning_trials["sgd"] == 6 and "left out, (nesterov=True, momentum=0): Nesterov" in warnings
    assert "the reference, adam, has no results" in warnings
    failed = summary.loc["adam"]
    assert (failed.seeds, failed.tuned, failed["rank"]) == (0, [], 2) and "lr" not in failed.params
    assert "no tuned setting" in " ".join(failed.warnings)
    errors = results.report().read_text().partition("<h3>Errors")[2].partition("</ul>")[0]
    assert "adam: Failed" in errors and "psgd-bench trial" in errors


def test_seeds_go_only_where_a_verdict_is_open(held):
    def outcome_of(trial):
        mean, spread = {0.1: (2, 0), 0.2: (1, 0.01), 0.3: (2, 1e-4), 0.4: (1.9, 0.08), 0.5: (2, 0.3)}[
            trial.options["lr"]
        ]
        return ended(trial, mean + spread * noise(trial) + trial.seed % 3 / 10)

    labels = ["base", "far", "same", "near", "noisy"]
    items = json.dumps([{"name": "sgd", "label": label, "lr": (i + 1) / 10} for i, label in enumerate(labels)])
    summary, results = held(f"reference: Base\nseeds: {{min: 4, max: 32}}\noptimizers: {items}", outcome_of)
    assert list(summary.verdict[labels[1:]]) == ["better", "equivalent", "better", "inconclusive"]
    assert list(summary.seeds[["far", "same", "noisy", "base"]]) == [4, 4, 32, 32] and 4 < summary.seeds["near"] < 32
    assert results.compare("base", "far").verdict[0] == "worse" and set(summary.target) == {2.1}
    assert "corrected for all pairs" in " ".join(results.compare("far", "same").warnings[0])


@pytest.mark.parametrize(("cost", "steps"), [("seconds: 20", [2000, 500]), ("evaluations: 900", [900, 450])])
def test_equal_cost_gives_each_a_whole_schedule(held, cost, steps):
    summary, results = held(
        f"""
        schedule: cosine
        warmup: 10%
        problems: [{{name: logistic_regression, train_for: {{{cost}}}}}]
        optimizers: [sgd, apollo]
        """,
        lambda trial: ended(trial, 1.0, *((0.01, 1) if trial.optimizer == "sgd" else (0.04, 2))),
    )
    assert list(summary.steps[["sgd", "apollo"]]) == steps and summary.params["apollo"]["warmup"] == 100
    assert {(p["steps"], p["warmup"]) for p in results.trials().problem_params} == {(n, n // 10) for n in steps}
    assert not any("unequal" in warning or "train_for" in warning for warning in summary.warnings["sgd"])


def test_a_cost_that_is_missed_is_warned_of(held):
    text = "train_for: {seconds: 5}\noptimizers: [{name: sgd, lr: 1}]"
    summary, _ = held(text, lambda trial: ended(trial, 1.0, 0.01 if trial.phase == "pilot" else 0.012))
    assert "it spent 6 seconds, which is 20% more than the 5 of train_for" in summary.warnings["sgd"]


def test_own_steps_that_defy_the_epochs_are_warned_of(held):
    text = "train_for: {epochs: 1}\noptimizers: [{name: sgd, lr: 1}, {name: adam, lr: 1, steps: 900}]"
    summary, _ = held(text, lambda trial: ended(trial, 1.0))
    assert ["not the 1 of train_for" in " ".join(summary.warnings[name]) for name in ("sgd", "adam")] == [False, True]


def test_a_target_that_is_not_the_references_says_why(held):
    text = "reference: adam\noptimizers: [{name: sgd, lr: 1}, {name: adam, lr: 1}]"
    for score, words in ((1.0, "meets the reference's"), (11.0, "There is no target")):
        _, results = held(text, lambda trial, score=score: ended(trial, score if trial.optimizer == "sgd" else 12.0))
        with Store(results.folder) as store:
            assert words in next(iter(rankings(Study(store)))).caption


def test_a_thin_search_is_warned_of_and_spare_trials_are_drawn_on_the_same_seed(held):
    lists = "{name: 'torch.optim:SGD', momentum: 0, weight_decay: 0, tune: {lr: [0.1, 0.01, 1]}}"
    text = f"tuning: {{budget: 6}}\noptimizers: [adamw, {lists}]"
    summary, results = held(text, lambda trial: ended(trial, 1 + miss(trial) + trial.seed % 10))
    assert ["too few to tune 4 settings" in " ".join(summary.warnings[name]) for name in ("adamw", "SGD")] == [
        True,
        False,
    ]
    with Store(results.folder) as store:
        (lists,) = (entry for entry in Study(store).entries if entry.label == "SGD")
        spent, best = best_so_far(lists, lists.tune)
    assert spent == [1, 2, 3, 6] and best[-1] == 1


def test_epochs_count_accumulated_batches(entry):
    planned = entry("logistic_regression", "sgd", "batch_size: 100, train_for: {epochs: 3}", top="")
    halved = entry("logistic_regression", "sgd, recipe: {accumulate: 2}", "batch_size: 100", "train_for: {epochs: 6}")
    assert planned.steps == halved.steps == 3 * (len(load_labelled("digits").train[1]) // 100)


@pytest.mark.parametrize("tuning", ["{}", "{budget: 40}"])
def test_speed_ups_tune_each_length_and_find_the_true_factor(held, tuning):
    def outcome_of(trial):
        pace, seconds = {"adamw": (1, 0.01), "adam": (1.5, 0.03), "sgd": (9, 0.01)}[trial.optimizer]
        penalty = miss(trial, 0.01 * (100 / trial.steps) ** 1.661) if trial.optimizer == "adamw" else 0
        return ended(trial, (pace * trial.steps) ** -0.5 * (1 + penalty / 3 + noise(trial) / 500), seconds)

    text = f"steps: 100\nreference: adamw\nspeedup: [0.5, 2, 4]\ntuning: {tuning}\n"
    summary, results = held(text + "optimizers: [adamw, {name: adam, lr: 1}, {name: sgd, lr: 1}]", outcome_of)
    adam, sgd = summary.loc["adam"], summary.loc["sgd"]
    assert (adam.speedup, adam.speedup_seconds) == pytest.approx((1.5, 0.5), rel=0.02)
    assert adam.speedup_low < adam.speedup < adam.speedup_high
    timed = (adam.speedup_seconds_low, adam.speedup_seconds_high)
    assert timed == pytest.approx((adam.speedup_low / 3, adam.speedup_high / 3))
    assert math.isnan(sgd.speedup) and sgd.speedup_low == 4 and math.isnan(sgd.speedup_high)
    assert "over 4× by steps" in results.compare("sgd", "adamw").speedup_text[0]
    assert set(results.trials().phase) == {"tune", "final", "speedup"}


def test_a_rival_with_fewer_seeds_is_drawn_where_it_meets_the_curve(held):
    def outcome_of(trial):
        if trial.optimizer == "adam":  # Its verdict stays open, so the reference runs all 16 seeds.
            return ended(trial, 0.1 * (1 + 0.3 * (-1) ** trial.seed))
        pace, luck = {"adamw": 1, "sgd": 2}[trial.optimizer], 1.1 if trial.seed < 4 else 1
        return ended(trial, luck * (pace * trial.steps) ** -0.5)

    text = "steps: 100\nreference: adamw\nspeedup: [2, 4]\nseeds: {min: 4, max: 16}\n"
    summary, results = held(text + "optimizers: [adamw, {name: adam, lr: 1}, {name: sgd, lr: 1}]", outcome_of)
    assert summary.seeds["sgd"] < summary.seeds["adamw"]
    lines = [line.get_xydata() for line in results.plot("scaling", only=["sgd", "adamw"]).axes[0].lines]
    means, level = (next(points for points in lines if len(points) == count) for count in (3, 2))
    assert level[1] == pytest.approx(means[1])


def test_a_finite_blow_up_diverges_and_no_target_is_met_untrained(held):
    scores = {0.1: 3.0, 0.2: 11.0, 0.3: 12.0, 0.4: 101.0}
    text = "seeds: 3\noptimizers: [{name: sgd, sweep: {lr: [0.1, 0.2, 0.3, 0.4]}}]"
    summary, results = held(text, lambda trial: ended(trial, scores[trial.options["lr"]]))
    assert list(summary.diverged) == [0, 0, 0, 3] and set(summary.target) == {3.0}
    assert results.trials().query("status == 'diverged'").score.isna().all()
    text = "problems: [{name: logistic_regression, maximize: true}]\n" + text
    assert not held(text, lambda trial: ended(trial, scores[trial.options["lr"]]))[0].diverged.any()


def test_a_dry_run_gives_the_least_and_the_most(contest):
    _, reuse, running = contest("""
        reference: adamw
        seeds: {min: 4, max: 32}
        tuning: {budget: 16}
        speedup: [0.5, 1, 2]
        optimizers: [adamw, sgd]
    """)
    least, most = 2 * (16 + 4) + 2 * (8 + 4), 2 * (16 + 32) + 2 * (8 + 32)
    assert f"at least {least} and at most {most} trials" in "\n".join(preview(running, reuse))
    _, reuse, running = contest("seeds: 4\noptimizers: [{name: sgd, lr: 1}]")
    assert "costs 4 trials" in "\n".join(preview(running, reuse))


def test_a_dry_run_counts_what_is_planned_and_not_the_nothing_that_has_run(contest):
    _, reuse, running = contest("""
        tuning: {budget: 6}
        optimizers:
          - {name: adamw, ablate: {weight_decay: 0}}
          - {name: 'torch.optim:SGD', momentum: 0, weight_decay: 0, tune: {lr: [0.1]}}
    """)
    text = "\n".join(preview(running, reuse))
    assert "warning: 6 trials are too few" in text and not re.search(r"\b0 (settings|to run)", text)
    assert "adamw[retuned] on logistic_regression: waits for a winner, then 5 to 20 final" in text
    assert "tunes lr in 6 trials" not in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tuning: {budget: 2}", "too small to search"),
        ("tuning: {budget: 9, seeds: 2}", "can't be spent exactly"),
        ("tuning: {budget: 9, trials: 9}", "not both"),
        ("tuning: {repeats: 2}", "needs a `budget`"),
        ("tuning: {budget: 9, repeats: 6}", "6 repeats need as many final seeds"),
        ("reference: adam", "Did you mean 'adamw'"),
        ("speedup: [1, 2]", "needs a `reference`"),
        ("speedup: [0, 2]", "multiples of the reference's length"),
        ("reference: adamw\nspeedup: [0.0001]", "can't be run"),
        ("seeds: {min: 8, max: 4}", "above the max"),
        ("seeds: {min: 4}", "needs both ends"),
        ("train_for: {seconds: 1, epochs: 2}", "expected one of"),
        ("steps: 5\ntrain_for: {seconds: 1}", "not both"),
        ("problems: [{name: rosenbrock, train_for: {epochs: 2}}]", "has no epochs"),
        ("tuning: {budget: 9}\noptimizers: [{name: adamw, tune: {betas.0: {linear: [1, 2]}}}]", "beta parameter"),
        ("optimizers: [{name: adamw, tune: {betas.0: {linear: [0.9, 0.5]}}}]", "the lower one first"),
        ("optimizers: [{name: adamw, tune: {betas.2: [0.5, 0.6]}}]", "unknown option 'betas.2'"),
        ("optimizers: [{name: adamw, tune: {warmup: {linear: [5, 20%]}}}]", "both in percent"),
    ],
)
def test_bad_designs_are_refused_before_any_training(contest, text, message):
    with pytest.raises(SuiteError, match=r"s\.yaml:\d") as error:
        contest(text + ("" if "optimizers" in text else "\noptimizers: [adamw]"))
    assert message in str(error.value)
