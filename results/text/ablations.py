"""The table of ablations."""

import math
from collections.abc import Iterator

from psgd_bench.results.analysis.ablations import Worth, rate_of, worths
from psgd_bench.results.analysis.caveats import warnings_across
from psgd_bench.results.analysis.comparison import Estimate
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.formatting import number
from psgd_bench.results.text.ranking import Ranking, margin_text
from psgd_bench.results.text.verdicts import estimate_text


def _row(worth: Worth) -> list[str]:
    entry, verdict = worth.entry, worth.verdict
    return [
        entry.label,
        entry.problem,
        estimate_text(Estimate.of_loss(verdict, entry.maximize), verdict.scale != "difference"),
        verdict.verdict,
        *(number(each.median) if math.isfinite(each.median) else "none" for each in (worth.standard, entry)),
        str(verdict.seeds),
        number(rate_of(entry), 3),
    ]


def ablation_tables(study: Study) -> Iterator[Ranking]:
    """One, if the suite has any ablation."""
    labels = {label for design in study.manifest.designs.values() for label in design.ablations}
    if not labels:
        return
    found = list(worths(study))
    caption = (
        "The worth of a component is how much worse the score is without it, seed by seed. Its 95% interval is "
        "corrected for the number of comparisons. The verdict is on the optimizer without it, with a margin of "
        f"{margin_text(study)}. The scores are medians. Each ablation has the winner's other settings."
    )
    if any(worth.ablation.standard != worth.ablation.full for worth in found):
        caption += " Its rate is tuned again, and so is that of the full optimizer, under the label [retuned]."
    header = ["#", "optimizer", "problem", "worth", "verdict", "full", "ablated", "seeds", "rate"]
    rows = [[str(place), *_row(worth)] for place, worth in enumerate(found, 1)]
    warnings = warnings_across(study, study.manifest.targets, labels)
    yield Ranking("Ablations", warnings, caption, header, rows, text_columns=(1, 2, 4), repeats_warnings=True)
