"""Ladders and ablations from the suite to the tables and figures, on invented outcomes."""

import math
import random
import re

import numpy as np
import pytest
from contest_tools import ended, miss
from harness_tools import header, write
from scipy import stats

from psgd_bench.results.analysis.comparison import Estimate
from psgd_bench.results.analysis.ladders import ladder_leads, speedup_trend
from psgd_bench.results.analysis.speedups import Speedup
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.overviews import overviews
from psgd_bench.results.text.ranking import rankings
from psgd_bench.results.text.verdicts import estimate_text
from psgd_bench.runners.rounds.preview import preview
from psgd_bench.suites import SuiteError

MLP = header("""
    class Net(Problem):
        tokens_per_batch = 10

        def __init__(self, d: int = 4, name_of_size: str = "", batch_size: int = 2, other: int = 0):
            self.d = d + len(name_of_size)

        def model(self):
            layers = torch.nn.Embedding(3, self.d), torch.nn.Linear(self.d, self.d), torch.nn.Linear(self.d, 3)
            return torch.nn.Sequential(*layers)

        def loss(self, model, batch):
            return model(torch.arange(3)).square().mean()

    class Pretrained(Net):
        def __init__(self, transfer: bool = False):
            self.d = 4
""")
LADDER = "problems: [{name: p.py:Net, sweep: {d: [16, 4, 8]}, transfer: {d: 4}}]\n"


@pytest.fixture(autouse=True)
def users_file(tmp_path):
    write(tmp_path / "p.py", MLP)


def study_of(results):
    return Study(Store(results.folder))


def jitter(trial):
    return 0.002 * random.Random(repr([trial.seed, trial.optimizer, trial.problem_options])).gauss(0, 1)


def test_winners_are_carried_by_the_rule_in_a_third_of_the_trials(held):
    _, results = held(LADDER + "optimizers: [adamw]", lambda t: ended(t, 1 + miss(t, 0.08 / t.problem_options["d"])))
    widest, first, middle = study_of(results).entries
    assert [len(entry.tune) for entry in (first, middle, widest)] == [16, 5, 5]
    assert (middle.origin.problem, widest.origin.problem) == ("Net[d=4]", "Net[d=8]")
    assert middle.origin.factors == {"lr": 0.5, "lr_scale@embedding": 2}
    assert middle.tune[0].trial.options["lr"] == pytest.approx(first.setting["lr"] / 2, rel=0.01)
    assert widest.setting["lr"] == pytest.approx(0.005, rel=0.15)
    assert widest.setting["betas.1"] == first.setting["betas.1"]
    assert widest.setting["lr_scale@embedding"] == pytest.approx(4 * first.setting["lr_scale@embedding"], rel=0.02)


def test_a_ladder_may_start_in_the_middle_and_have_repeats(held):
    text = LADDER.replace("{d: 4}", "{d: 8}") + "tuning: {budget: 12, repeats: 2}\noptimizers: [sgd]"
    entries = study_of(held(text, lambda t: ended(t, 1 + miss(t)))[1]).entries
    assert [(e.searches, e.origin and e.origin.problem) for e in entries] == [([4, 4], "Net[d=8]")] * 2 + [
        ([12, 12], None)
    ]
    assert len({run.trial.seed for run in entries[0].tune}) == 2


LEADS = {"sgd": (0.1, 0.2, 0.3), "adam": (0.3, 0.2, 0.1), "rmsprop": (0.2, 0.2, 0.2), "accsgd": (-0.1, -0.2, -0.3)}


@pytest.mark.parametrize("maximize", [False, True])
def test_a_lead_grows_holds_or_shrinks(held, maximize):
    def outcome(trial):
        lead = LEADS.get(trial.optimizer, (0, 0, 0))[int(math.log2(trial.problem_options["d"])) - 2]
        return ended(trial, 3 + (lead if maximize else -lead) + jitter(trial))

    rivals = ", ".join(f"{{name: {name}, lr: 0.1}}" for name in ["adamw", *LEADS])
    ladder = LADDER.replace("sweep", f"maximize: {maximize}, sweep")
    _, results = held(f"{ladder}seeds: 5\nreference: adamw\noptimizers: [{rivals}]", outcome)
    (found,), (table,) = ladder_leads(study := study_of(results)), overviews(study)
    assert [lead.trend for lead in found.leads] == ["grows", "shrinks", "holds", "shrinks"]
    scores = {(entry.problem[len("Net[d=") : -1], entry.label): entry.scores for entry in study.entries}
    for lead in found.leads:
        assert all(each.low < known < each.high < known + 0.02 for each, known in zip(lead.at, LEADS[lead.label]))
        small, large = (np.subtract(scores[size, "adamw"], scores[size, lead.label]) for size in ("4", "16"))
        changes = (small - large) if maximize else (large - small)
        low, high = stats.ttest_1samp(changes, 0).confidence_interval()
        assert lead.change.value == pytest.approx(changes.mean())
        assert 0.95 * (high - low) < lead.change.high - lead.change.low < 2 * (high - low)  # It is corrected for four.
    assert table.header[2:] == ["d 4", "d 8", "d 16", "trend"]
    assert table.findings["adam"].startswith("adam is ahead at every size. adam's lead over adamw shrinks")
    assert table.findings["accsgd"].startswith("accsgd falls further behind adamw from d 4 to 16")
    assert any(re.match(r"adamw on Net.*stays the same at every size", line) for line in table.warnings)
    axes = results.plot("ladder", only="sgd", size=(3.25, 2.4)).axes[0]
    assert list(axes.lines[0].get_ydata()) == pytest.approx(LEADS["sgd"], abs=0.01)
    assert list(axes.lines[0].get_xdata()) == [4, 8, 16] and 3 < axes.get_xlim()[0] < axes.get_xlim()[1] < 20


def test_noise_or_a_lost_seed_gives_no_trend(held):
    def outcome(trial):
        is_lost = (trial.optimizer, trial.seed, trial.problem_options["d"]) == ("adam", 1, 16)
        return ended(trial, None if is_lost else 3 + 100 * jitter(trial))

    rivals = ", ".join(f"{{name: {name}, lr: 0.1}}" for name in ["adamw", "sgd", "adam"])
    (found,) = ladder_leads(study_of(held(f"{LADDER}seeds: 5\noptimizers: [{rivals}]", outcome)[1]))
    assert found.standard == "adamw" and [lead.trend for lead in found.leads] == ["unclear", "unknown"]
    assert found.leads[0].seeds_needed > 5 and found.leads[1].change is None


def test_a_ladder_of_speedups(held):
    def outcome(trial):
        factor = {4: 2, 8: 1.5, 16: 1.2}[trial.problem_options["d"]] if trial.optimizer == "sgd" else 1
        return ended(trial, (1 + miss(trial) / 100) * 30 * (factor * trial.steps) ** -0.5 + jitter(trial))

    text = f"{LADDER}seeds: 5\nreference: adamw\nspeedup: [0.5, 1.8]\noptimizers: [adamw, sgd]"
    _, results = held(text, outcome)
    faster, gaps = ladder_leads(study_of(results))
    assert [(each.value, each.beyond) for each in faster.leads[0].at] == [
        (1.8, 1),
        (pytest.approx(1.5, rel=0.03), 0),
        (pytest.approx(1.2, rel=0.03), 0),
    ]
    straddling = Estimate(2, 1.8, 2, beyond=1, open_ends=(False, True))
    assert estimate_text(straddling, is_ratio=True) == "over 2× (1.8× to over 2×)" and straddling.arrows == [(2, 1)]
    assert faster.leads[0].trend == gaps.leads[0].trend == "shrinks"
    assert "speed-up" in results.plot("ladder").axes[0].get_ylabel()
    assert "lead" in results.plot("ladder", metric="gap").axes[0].get_ylabel()


@pytest.mark.parametrize(
    ("small", "large", "trend"),
    [
        ((1.4, 1.35, 1.45), (1.45, 1.4, 1.5), "holds"),
        ((1.4, 1.2, 1.6), (1.5, 1.3, 1.8), "unclear"),
        ((1.4, 1.2, 1.6), (math.inf, math.inf, math.inf), "grows"),
        ((math.inf, math.inf, math.inf), (math.inf, math.inf, math.inf), "unclear"),
        ((0, 0, 0), (0, 0, 0), "unclear"),
        ((1.4, math.nan, math.nan), (3, math.nan, math.nan), "unclear"),
    ],
)
def test_a_speedup_past_the_measured_lengths_claims_nothing_there(small, large, trend):
    assert speedup_trend(Speedup(*small, 0.5, 4), Speedup(*large, 0.5, 4)) == trend


def test_a_failed_search_skips_what_would_start_from_it(held):
    text = LADDER + "optimizers: [adamw, {name: sgd, ablate: {momentum: 0}}]"
    study = study_of(held(text, lambda t: ended(t, None if t.optimizer == "sgd" else 1 + miss(t)))[1])
    assert len(study.skipped) == 8 and all("were to come from sgd" in entry.skipped for entry in study.skipped)
    assert [[entry.label for entry in ranked] for ranked in study.ranked.values()] == [["adamw"]] * 3


def test_each_value_of_another_option_has_a_ladder_and_text_goes_by_parameters(contest):
    sweep = "sweep: {name_of_size: [large, s], other: [1, 2]}, transfer: {name_of_size: s}"
    plan, reuse, running = contest(f"problems: [{{name: p.py:Net, {sweep}}}]\noptimizers: [adamw]")
    assert [(ladder.name, ladder.option) for ladder in plan.ladders] == [
        (f"Net[other={i}]", "parameters") for i in (1, 2)
    ]
    assert [rung.size for rung in plan.ladders[0].rungs] == [63, 147]
    assert "and tunes lr and weight_decay again in 5 trials" in "\n".join(preview(running, reuse))


def test_a_ladder_of_lengths_in_tokens(contest):
    sweep = "sweep: {train_for: [{tokens: 100}, {tokens: 400}]}, transfer: {train_for: {tokens: 100}}"
    plan, *_ = contest(
        f"problems: [{{name: p.py:Net, {sweep}}}]\noptimizers: [{{name: sgd, recipe: {{accumulate: 2}}}}]"
    )
    assert plan.ladders[0].option == "tokens" and [entry.steps for entry in plan.entries] == [5, 20]


def test_tokens_per_parameter_follow_the_model(contest):
    plan, *_ = contest(f"train_for: {{tokens_per_parameter: 20}}\n{LADDER}optimizers: [sgd]")
    assert [entry.steps for entry in plan.entries] == [2 * (d * d + 7 * d + 3) for d in (16, 4, 8)]


def test_a_constructor_keeps_its_own_option_called_transfer(contest):
    plan, *_ = contest("problems: [{name: p.py:Pretrained, transfer: true}]\noptimizers: [sgd]")
    assert plan.problems[0].options == {"transfer": True} and not plan.ladders


def test_an_ablation_keeps_the_winners_settings_and_its_worth_is_not_the_gain_of_its_search(held):
    def outcome(trial):
        best, loss = (0.3, 0.2) if trial.options["eps"] == 0.5 else (0.017, 0)
        return ended(trial, 1 + loss + miss(trial, best) + jitter(trial))

    ablate = "{eps: 0.5, amsgrad: true, plain: {betas.0: 0, weight_decay: 0}}"
    rivals = f"[{{name: sgd, lr: 1}}, {{name: adamw, ablate: {ablate}}}]"
    text = f"problems: [p.py:Net]\nseeds: 5\nreference: sgd\noptimizers: {rivals}"
    summary, results = held(text, lambda t: outcome(t) if t.optimizer == "adamw" else ended(t, 2 + jitter(t)))
    _, full, control, eps, _, plain = (study := study_of(results)).entries
    assert [e.label for e in (control, eps, plain)] == ["adamw[retuned]", "adamw[eps=0.5]", "adamw[plain]"]
    assert len(full.tune) == 16 and eps.setting == full.setting | {"lr": pytest.approx(0.3, rel=0.15)}
    assert plain.params["betas"] == [0, full.setting["betas.1"]] and plain.params["weight_decay"] == 0
    (table,) = overviews(study)
    assert [row[4] for row in table.rows] == ["worse", "equivalent", "equivalent"] and table.rows[1][3] == "0 (0 to 0)"
    assert any(line.startswith("adamw[amsgrad=True] on Net: its results are identical") for line in table.warnings)
    assert "are identical" in str(summary.loc["adamw[amsgrad=True]"].warnings)
    row = summary.loc[eps.label]
    assert (row.verdict, row.against, row.difference) == ("worse", control.label, pytest.approx(0.2, abs=0.01))
    assert list(rankings(study)[0].findings) == ["adamw"]
    assert "Against sgd unless the row names another" in str(rankings(study)[0])
    assert results.plot("ablation", size=(3.25, 2.4)).axes[0].lines[0].get_xdata() == pytest.approx(
        np.array([0.2]), abs=0.01
    )
    with pytest.raises(StoreError, match="needs a problem with `transfer`"):
        results.plot("ladder")


def test_a_search_that_its_retuned_twin_beats_is_said_to_have_fallen_short(held):
    text = "problems: [p.py:Net]\nseeds: 5\noptimizers: [{name: sgd, tune: {lr: [0.1, 1]}, ablate: {momentum: 0}}]"
    summary, _ = held(text + "\ntuning: {extend: false}", lambda t: ended(t, 1 + miss(t, 0.001) + jitter(t)))
    assert "its search fell short, as sgd[retuned] ends at" in str(summary.loc["sgd"].warnings)


@pytest.mark.parametrize(("unlucky", "is_said"), [(1, True), (3, False)])
def test_a_retuned_twin_must_win_on_most_seeds_but_not_on_all(held, unlucky, is_said):
    def outcome(trial):
        is_unlucky = trial.seed < unlucky and trial.options["lr"] < 0.1
        return ended(trial, 1 + miss(trial, 0.001) + 100 * is_unlucky)

    text = "problems: [p.py:Net]\nseeds: 7\noptimizers: [{name: sgd, tune: {lr: [0.1, 1]}, ablate: {momentum: 0}}]"
    summary, _ = held(text + "\ntuning: {extend: false}", outcome)
    assert ("its search fell short" in str(summary.loc["sgd"].warnings)) == is_said


def test_a_twin_whose_rate_was_only_lucky_in_tuning_is_said_to_understate_the_worths(held):
    def outcome(trial):
        return ended(trial, 1 + miss(trial, 0.1 if trial.seed < 5 else 0.001) + jitter(trial))

    text = "problems: [p.py:Net]\nseeds: 5\noptimizers: [{name: sgd, tune: {lr: [0.1, 1]}, ablate: {momentum: 0}}]"
    summary, results = held(text + "\ntuning: {extend: false}", outcome)
    (table,) = overviews(study_of(results))
    assert any(re.match(r"sgd\[retuned\].*its new rate does worse than that of sgd", line) for line in table.warnings)
    assert "fell short" not in str(summary.loc["sgd"].warnings)


def test_only_what_a_brief_search_has_varied_counts_as_tuned_again(held):
    def outcome(trial):
        return ended(trial, 1 + miss(trial, 0.01 if trial.problem_options["d"] == 4 else 0.03))

    study = study_of(held(LADDER + "optimizers: [adamw, sgd]", outcome)[1])
    for entry in (entry for entry in study.entries if entry.origin):
        decays = {run.trial.options["weight_decay"] for run in entry.tune}
        assert entry.origin.retuned == (["lr", "weight_decay"] if len(decays) > 1 else ["lr"])
    assert re.search(r"tuned lr and weight_decay \(in [123] of those 4 searches\)", overviews(study)[0].caption)


def test_kron_without_momentum_whitens_the_gradient(held):
    text = "problems: [p.py:Net]\nseeds: 2\noptimizers: [{name: kron, ablate: {momentum: 0}}]"
    full, _, ablated = study_of(
        held(text, lambda t: ended(t, 1 + miss(t) + (t.options["whiten_grad"] is True)))[1]
    ).entries
    assert not full.params["whiten_grad"] and (ablated.params["momentum"], ablated.params["whiten_grad"]) == (0, True)


@pytest.mark.parametrize(
    ("problem", "optimizer", "cause"),
    [
        ("transfer: {d: 4}", "", "d isn't swept"),
        ("sweep: {d: [4, 8]}, transfer: d", "", "name one swept option"),
        ("sweep: {d: [4, 8]}, transfer: {dd: 4}", "", "unknown option 'dd'"),
        ("sweep: {d: [4, 8]}, transfer: {d: 5}", "", "5 is not among the swept values, 4, 8"),
        ("sweep: {d: [4]}, transfer: {d: 4}", "", "two or more values"),
        ("sweep: {name_of_size: [a, b]}, transfer: {name_of_size: a}", "", "no order of size"),
        ("", "ablated: {momentum: 0}", "Did you mean 'ablate'"),
        ("", "ablate: {off: {recipe: {average: null}}}", "has off already"),
        ("", "ablate: [momentum]", "give each option the value"),
        ("", "ablate: {momentun: 0}", "unknown option 'momentun'"),
        ("", "ablate: {both: {momentun: 0}}", "unknown option 'momentun'"),
        ("", "ablate: {nesterov: false}", "has nesterov=False already"),
        ("", "ablate: {momentum: -1}", "momentum"),
        ("reference: 'sgd[momentum=0]'", "ablate: {momentum: 0}", "compared with sgd alone"),
    ],
)
def test_mistakes_are_refused(contest, problem, optimizer, cause):
    with pytest.raises(SuiteError, match=cause):
        contest(f"problems: [{{name: p.py:Net, {problem}}}]\noptimizers: [{{name: sgd, {optimizer}}}]")


def test_tokens_need_a_problem_that_has_them(contest):
    with pytest.raises(SuiteError, match=r"has no tokens.*tokens_per_batch"):
        contest("train_for: {tokens: 20e6}\noptimizers: [sgd]")
