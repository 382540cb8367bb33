"""The table of exponents, in the form of a ranking."""

import math

from psgd_bench.results.analysis.power_laws import power_laws
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.formatting import number
from psgd_bench.results.text.ranking import Ranking


def exponent_tables(study: Study) -> list[Ranking]:
    """One, if the suite has a `power_law`."""
    if not (asked := study.manifest.power_law):
        return []
    laws = sorted(power_laws(study), key=lambda law: math.inf if law.exponent is None else law.exponent)
    rows = [
        [
            "–" if law.exponent is None else str(rank),
            law.label,
            "–" if law.exponent is None else f"{law.exponent:.3f}",
            "{:.3f} – {:.3f}".format(*law.interval) if law.interval else "–",
            *[number(law.published)] * bool(asked.published),
        ]
        for rank, law in enumerate(laws, 1)
    ]
    caption = (
        f"The steps that lower the score by a factor of e grow as {asked.option} to this power. "
        "The 95% interval is over seeds, for the settings as they were tuned."
    )
    header = ["#", "optimizer", "exponent", "interval", *["published"] * bool(asked.published)]
    warnings = [f"{law.label} has no exponent: {law.obstacle}" for law in laws if law.obstacle]
    return [Ranking(f"Exponents of {asked.option}", warnings, caption, header, rows)]
