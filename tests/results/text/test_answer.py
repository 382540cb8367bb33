"""The answer's sentences, the tally across problems, and the ranking's columns."""

from contextlib import ExitStack

import pytest
from harness_tools import invent_store

from psgd_bench.results.analysis.comparison import MAX_PAIRED, Field, known_verdicts
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.records import Ablation, Design, Entry
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text import answer
from psgd_bench.results.text.ranking import rankings
from psgd_bench.results.text.tally import sweep_sentences, tally_table


def near(level, noise=0.0):
    """Six scores. All contestants share a seed's luck, and `noise` is their own."""
    return [level + 0.01 * seed + noise * (-1) ** seed for seed in range(6)]


@pytest.fixture
def contents_of(tmp_path):
    def made(scores, only=None, edit=lambda manifest: None, **design):
        folder = invent_store(tmp_path / str(len(list(tmp_path.iterdir()))), scores)
        store = opened.enter_context(Store(folder))
        manifest = store.manifest()
        manifest.designs = {problem: Design(**design) for problem in scores}
        edit(manifest)
        store.set_manifest(manifest)
        return Contents(Selection(Study(store), only))

    with ExitStack() as opened:
        yield made


@pytest.mark.parametrize(
    ("rivals", "in_full", "in_brief"),
    [
        ({"b": near(2), "c": near(3)}, "It is better than all the others, of which the next is b (", "and is better"),
        ({"b": near(1.05, 0.3), "c": near(3)}, "no clear win: 6 seeds can't separate it from b (", "isn't clearly"),
        ({"b": near(1.001)}, "no win: it is equivalent to b, within 1% (", "but is equivalent to b"),
        ({"b": near(1.009, 0.003)}, "no clear win: it is ahead of b, but perhaps by under 1% (", "isn't clearly"),
        # The runner-up is beaten, but the third is not.
        ({"b": near(1.1), "c": near(1.4, 0.9)}, "can't separate it from c (", "isn't clearly better than c"),
        ({"b": [None] * 6}, "(no score to compare; 6 seeds; b diverged on 6)", "and is better than b"),
        ({"b": near(1)}, "a and b tie for first place", "a and b tie for first place."),
    ],
)
def test_the_answer_claims_what_the_seeds_show(contents_of, rivals, in_full, in_brief):
    contents = contents_of({"p": {"a": near(1), **rivals}})
    (paragraph,) = answer.of_problem(contents, "p")
    assert in_full in paragraph and "of 1.025." in paragraph and paragraph.count(". ") <= 2
    assert in_brief in answer.briefly(contents, "p")
    assert answer.overall(contents) == "" and tally_table(contents) is None


def test_an_open_verdict_says_how_many_seeds_it_needs_and_the_reference_is_named_once(contents_of):
    contents = contents_of({"p": {"a": near(1), "b": near(1.05, 0.3), "usual": near(2)}}, reference="usual")
    paragraph = " ".join(answer.of_problem(contents, "p"))
    assert f"about {contents.verdicts['p']['a', 'b'].seeds_needed} would settle it" in paragraph
    assert "better than the reference, usual (difference -1, interval" in paragraph and paragraph.count("usual") == 1


def test_a_narrowed_answer_keeps_the_true_place(contents_of):
    contents = contents_of({"p": {"a": near(1), "b": near(2), "c": near(3)}}, only=["b", "c"])
    assert answer.briefly(contents, "p").startswith("Of those shown, b is in the highest place, 2 of 3")


MIXED = {
    "p": {"a": near(1), "b": near(1.001), "c": near(2)},
    "q": {"a": near(1), "b": near(2), "c": near(2.05, 0.3)},
}


def test_the_tally_keeps_ties_apart_from_doubts_and_hiding_changes_no_count(contents_of):
    table = tally_table(contents := contents_of(MIXED))
    assert table.header == ["#", "optimizer", "wins", "ties", "losses", "can't tell"]
    assert table.rows == [list("1a3100"), list("2b1111"), list("3c0031")]
    assert tally_table(contents_of(MIXED, only="c")).rows == table.rows[2:]
    assert answer.overall(contents).startswith(
        "No optimizer is the clear winner on both problems. a has the best record, 3 wins and 0 losses in 4 comparisons"
    )


@pytest.mark.parametrize(
    ("second", "claim"),
    [
        (near(2), "a is better than every rival on both"),
        (near(1), "are equivalent on"),
        (near(1, 0.3), "On neither problem"),
    ],
)
def test_the_overall_answer(contents_of, second, claim):
    assert claim in answer.overall(contents_of({problem: {"a": near(1), "b": second} for problem in "pq"}))


def test_a_skipped_contestant_is_counted_where_it_ran(contents_of):
    def skip(manifest):
        manifest.entries.append(Entry("q", "c", skipped="it needs matrices"))

    table = tally_table(contents_of(MIXED | {"q": {"a": near(1), "b": near(2)}}, edit=skip))
    assert table.header[-1] == "problems" and table.rows[-1] == list("3c00201")


def test_only_a_league_competes(contents_of, monkeypatch):
    def by_letter(members, metric):
        return [[each for each in members if each.label[0] == letter] for letter in "nw"]

    for module in ("study", "comparison"):
        monkeypatch.setattr(f"psgd_bench.results.analysis.{module}.in_leagues", by_letter)
    contents = contents_of({key: {"n1": near(1), "n2": near(2), "w1": near(3), "w2": near(4)} for key in "pq"})
    table = tally_table(contents)
    assert [row[:3] for row in table.rows[:2]] == [["1", "n1", "2"], ["1", "w1", "2"]] and "criterion" in table.caption
    assert "Whitening: w1 ranks first, and is better than w2." in answer.briefly(contents, "p")
    assert "clear winner" in answer.overall(contents)


def test_ablations_are_neither_rivals_nor_a_sweep(contents_of):
    scores = {key: {"a": near(1), "b": near(2), "a[x=0]": near(0.5), "a[x=1]": near(3)} for key in "pq"}
    contents = contents_of(scores, ablations={label: Ablation("a", "a", "x") for label in ("a[x=0]", "a[x=1]")})
    assert tally_table(contents).rows == [list("1a2000"), list("2b0020")] and not sweep_sentences(contents)
    assert answer.briefly(contents, "p") == "a ranks first (ablations aside), and is better than b."


def test_a_crowded_study_is_judged_against_its_leader_as_if_all_pairs_were(contents_of):
    crowd = {f"o[k={i}]": near(1 + i / 10, 0.03 * (i % 3)) for i in range(MAX_PAIRED + 1)}
    contents = contents_of(dict.fromkeys("pq", crowd))
    known, every = known_verdicts(contents.study, "p"), Field.of(contents.study, "p").all_verdicts()
    assert len(known) == 2 * MAX_PAIRED and not contents.verdicts["p"]
    assert all(found.high - found.low >= every[key].high - every[key].low for key, found in known.items())
    table = tally_table(contents)
    assert [sum(map(int, row[2:])) for row in table.rows] == [2 * MAX_PAIRED] + [2] * MAX_PAIRED
    assert "leader" in table.caption and "o[k=1] (difference" in answer.of_problem(contents, "p")[0]
    assert "k=0 furthest ahead" in sweep_sentences(contents)[0]


def test_a_sweep_says_where_its_members_differ(contents_of):
    def members(second):
        return {"k[dQ=A]": near(1), "k[dQ=B]": second, "other": near(5)}

    scores = {"apart": members(near(2)), "alike": members(near(1.001)), "noisy": members(near(1.05, 0.3))}
    (sentence,) = sweep_sentences(contents_of(scores))
    assert sentence == (
        "The 2 variants of k[dQ=…] differ on apart, with dQ=A ahead and dQ=B behind; they are equivalent on alike; "
        "on noisy, the seeds can't tell whether they differ."
    )
    assert sweep_sentences(contents_of(scores, only="k[dQ=B]")) == [sentence]
    assert sweep_sentences(contents_of(scores, only="other")) == []
    mixed = {"p": members(near(2)), "q": members(near(2)), "r": members(near(0.5))}
    assert sweep_sentences(contents_of(mixed))[0].endswith("dQ=A ahead and dQ=B behind overall, though not on r.")
    assert sweep_sentences(contents_of({"noisy": scores["noisy"]})) == [
        "The seeds can't tell whether the 2 variants of k[dQ=…] differ."
    ]


@pytest.mark.parametrize(("reference", "verdicts"), [("b", ["better", "reference"]), (None, ["leader", "worse"])])
def test_a_ranking_is_in_reading_order_and_explains_its_columns(contents_of, reference, verdicts):
    (table,) = rankings(contents_of({"p": {"a": near(1), "b": near(2)}}, reference=reference).study)
    assert table.header[: table.main_columns] == ["#", "optimizer", "score", "interval", "verdict"]
    assert [row[4] for row in table.rows] == verdicts and list(table.glossary) == table.header[3:]


@pytest.mark.parametrize(("seeds", "meaning"), [(5, "lowest and highest"), (6, "median's 95%")])
def test_an_interval_claims_95_percent_only_with_enough_seeds(contents_of, seeds, meaning):
    (table,) = rankings(contents_of({"p": {"a": near(1)[:seeds]}}).study)
    assert meaning in table.glossary["interval"]


def test_uneven_seeds_are_among_the_main_columns(contents_of):
    (table,) = rankings(contents_of({"p": {"a": near(1)[:4], "b": near(2)}}).study)
    assert table.header[3 : table.main_columns] == ["interval", "seeds", "verdict"]
    assert [row[4] for row in table.rows] == ["4", "6"] and table.header.count("seeds") == 1


def test_a_rival_that_failed_leaves_a_clear_win_clear(contents_of):
    contents = contents_of({"p": {"a": near(1), "b": near(2), "c": near(3), "d": near(4)}})
    for run in contents.study.ranked["p"][-1].final:
        run.outcome.status = "failed"
    assert answer.briefly(contents, "p") == "a ranks first, and is better than all the others that didn't fail."
