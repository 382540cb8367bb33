"""The tables of ladders."""

from collections import Counter
from collections.abc import Iterator

from psgd_bench.results.analysis.caveats import warnings_across
from psgd_bench.results.analysis.ladders import HOLDING_SPEEDUP, SPEEDUP, Lead, Leads, ladder_leads
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.formatting import listed, number, span
from psgd_bench.results.storage.records import Ladder
from psgd_bench.results.text.ranking import Ranking, metric_name
from psgd_bench.results.text.verdicts import estimate_text

# A change that lies at the margin would take thousands.
_MOST_SEEDS_ADVISED = 100


def lead_name(study: Study, found: Leads) -> str:
    if found.measure == SPEEDUP:
        return f"speed-up over {found.standard}, by steps"
    score = metric_name(study, next(rung.problem for rung in found.ladder.rungs if rung.problem in study.ranked))
    return f"lead over {found.standard} in {score}" + (", as a ratio" if found.measure == "ratio" else "")


def trend_sentence(found: Leads, lead: Lead) -> str:
    (first, *_, last), is_ratio = found.ladder.rungs, found.measure != "difference"
    sizes = f"from {found.ladder.option} {number(first.size)} to {number(last.size)}"
    subject = f"{lead.label}'s {'speed-up' if found.measure == SPEEDUP else 'lead'} over {found.standard}"
    if lead.trend == "unknown":
        return f"Whether {subject} holds {sizes} is unknown, as a score is missing at one of those sizes."
    ends = [end for end in (lead.at[0], lead.at[-1]) if end]
    claim = f"{subject} {lead.trend} {sizes}"
    if lead.trend == "unclear":
        claim = f"These seeds can't tell whether {subject} grows or shrinks {sizes}"
    elif lead.trend != "holds" and all(end.value < float(is_ratio) for end in ends):
        claim = (
            f"{lead.label} {'gains on' if lead.trend == 'grows' else 'falls further behind'} {found.standard} {sizes}"
        )
    values = " and then ".join(estimate_text(end, is_ratio, with_interval=False) for end in ends)
    change = f". On the first {lead.seeds} seeds, the change is {estimate_text(lead.change, is_ratio)}"
    is_in_reach = lead.seeds_needed and lead.seeds_needed <= _MOST_SEEDS_ADVISED
    needed = f" It would take about `seeds: {lead.seeds_needed}` to settle that." if is_in_reach else ""
    is_ahead = all(each and each.low > float(is_ratio) for each in lead.at)
    opening = f"{lead.label} is ahead at every size. " if is_ahead else ""
    return f"{opening}{claim}: {values}{change if lead.seeds > 1 else ''}.{needed}"


def _tuning_words(study: Study, ladder: Ladder) -> str:
    own = {rung.problem for rung in ladder.rungs} - {ladder.start}
    carried = [e for e in study.entries if e.problem in own and e.origin and e.origin.problem != e.problem]
    (start,) = (rung.size for rung in ladder.rungs if rung.problem == ladder.start)
    if not carried:
        return "No setting was carried."
    counts = Counter(name for entry in carried if entry.origin for name in entry.origin.retuned)
    again = [
        name if n == len(carried) else f"{name} (in {n} of those {len(carried)} searches)" for name, n in counts.items()
    ]
    trials = span([len(entry.tune) for entry in carried])
    return f"Settings were searched at {ladder.option} {number(start)} and carried from size to size" + (
        f". Searches of {trials} trials then tuned {listed(again)}." if again else "."
    )


def _table(study: Study, found: Leads) -> Ranking:
    ladder, is_ratio = found.ladder, found.measure != "difference"
    rule, corrected = "The trend is tested seed by seed", ", and corrected for the number of comparisons"
    if found.measure == SPEEDUP:
        corrected = ""
        rule = f"A trend needs intervals that don't overlap, or that fit within {HOLDING_SPEEDUP:g}× to hold"
    sizes = [f"{rung.problem}, with {rung.parameters:,} parameters" for rung in ladder.rungs]
    caption = (
        f"The {lead_name(study, found)}; a larger one is better. The 95% intervals are over seeds, for the settings as "
        f"they were tuned{corrected}. {rule}, between the smallest and the largest size, and says nothing beyond them. "
        + f"{_tuning_words(study, ladder)} The sizes are {'; '.join(sizes)}."
    )
    header = ["#", "optimizer", *(f"{ladder.option} {number(rung.size)}" for rung in ladder.rungs), "trend"]
    rows = [
        [str(place), lead.label, *(estimate_text(each, is_ratio) for each in lead.at), lead.trend]
        for place, lead in enumerate(found.leads, 1)
    ]
    title = f"Ladder of {ladder.name}" + (", by speed-up" if found.measure == SPEEDUP else "")
    findings = {lead.label: trend_sentence(found, lead) for lead in found.leads}
    problems = [rung.problem for rung in ladder.rungs]
    warnings = warnings_across(study, problems, [found.standard, *findings])
    return Ranking(title, warnings, caption, header, rows, findings, repeats_warnings=True)


def ladder_tables(study: Study) -> Iterator[Ranking]:
    return (_table(study, found) for found in ladder_leads(study))
