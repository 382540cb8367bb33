"""All that a dry run would download. Planning itself stops at the first data set that is missing."""

import math
from collections.abc import Callable
from functools import wraps

from psgd_bench.runners.planning.plan import Plan
from psgd_bench.runners.planning.problems import ProblemItem
from psgd_bench.runners.planning.sources import Sources
from psgd_bench.suites.data.downloads import WouldDownload
from psgd_bench.suites.format.schema import Suite

Planner = Callable[[Suite, str, bool], Plan]


def _missing(suite: Suite) -> list[str]:
    sources, lines = Sources(suite), list[str]()
    for item in (ProblemItem(suite, item, sources) for item in suite.problems):
        for label, nodes in item.variations():
            try:
                item.arena(label, nodes, "cpu", math.inf)
            except WouldDownload as missing:
                lines += missing.args
    return lines


def naming_every_download(make_plan: Planner) -> Planner:
    @wraps(make_plan)
    def planner(suite: Suite, device: str, remote: bool) -> Plan:
        try:
            return make_plan(suite, device, remote)
        except WouldDownload as first:
            raise WouldDownload(*dict.fromkeys([*first.args, *_missing(suite)])) from None

    return planner
