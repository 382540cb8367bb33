"""Turning seconds or evaluations into steps, by short trials that are stored like any other.

So the steps stay the same when a run is repeated. They are measured before tuning, and a tuned setting that changes the
cost of a step makes the trial miss its aim.
"""

import math

from psgd_bench.results.storage.records import FIRST_TUNING_SEED, Outcome, Trial
from psgd_bench.runners.optimizers.axes import Setting
from psgd_bench.runners.planning.plan import PlannedEntry
from psgd_bench.suites.format.schema import MAX_STEPS

MAX_PILOTS = 3
_FIRST_STEPS = 10
# A pilot is long enough at a tenth of the whole cost, within these bounds. The lower ones even out
# a machine's hiccups, and work that is done only on some steps.
_SHARE = 0.1
_BOUNDS = {"seconds": (0.5, 30.0), "evaluations": (400.0, 4000.0)}
# A pilot that was aimed at a cost may fall this short of it, as the first steps are the slowest.
_NEAR_ENOUGH = 0.7


class Pacer:
    """`pilot` is the trial that it waits for, or None once `planned` has its steps."""

    def __init__(self, planned: PlannedEntry, setting: Setting) -> None:
        self.planned, self._setting = planned, setting
        ((self._unit, self._amount),) = planned.unmeasured.items()
        self._pilots = 0
        self.pilot: Trial | None = self._pilot(_FIRST_STEPS)

    def _pilot(self, steps: int) -> Trial:
        self._pilots += 1
        return self.planned.lasting(steps).trial(self._setting, FIRST_TUNING_SEED, "pilot")

    def hear(self, outcome: Outcome) -> None:
        spent = outcome.spent(self._unit) if outcome.finished else None
        if not spent:  # Its other trials will meet the same end, and report it.
            self.planned, self.pilot = self.planned.lasting(_FIRST_STEPS), None
            return
        (least, most), each = _BOUNDS[self._unit], spent / outcome.steps
        enough = min(self._amount, max(least, min(most, _SHARE * self._amount)))
        if spent < _NEAR_ENOUGH * enough and outcome.status == "ok" and self._pilots < MAX_PILOTS:
            self.pilot = self._pilot(math.ceil(enough / each))
        else:
            self.planned, self.pilot = self.planned.lasting(min(max(1, round(self._amount / each)), MAX_STEPS)), None
