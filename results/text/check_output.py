"""A check's findings as rows, Markdown, JUnit XML, and a record for the history."""

import re
import textwrap
from typing import Any
from xml.etree import ElementTree

from psgd_bench.results.analysis.gate.costs import SPEEDS, speed
from psgd_bench.results.analysis.gate.finding import Finding, typical
from psgd_bench.results.formatting import markdown, markdown_table, number
from psgd_bench.results.storage.baseline import Seed
from psgd_bench.results.storage.records import finite_or_none
from psgd_bench.results.text.terminal import harmless, print_heading, print_prose, print_table

HEADER = ["problem", "optimizer", "result", "baseline", "now", "change", "p", "seeds", *SPEEDS.values()]
CAPTION = (
    "Scores are means over the seeds that finished both times, and geometric means for a positive loss. If no seed "
    "did, they are medians. A small p means that the change is unlikely to be luck. Step times are multiples of the "
    "baseline's."
)
_UNFINISHED = "The check ended with an error, and has no result."
_SEEDS_NAMED = 8
REPLAY = "To run the worst seed of each:"
MEASURES = ("score", "evaluations", "state_bytes", "relative_time")


def _result(finding: Finding) -> str:
    if finding.regressions:
        return "REGRESSED"
    return "in doubt" if finding.notes else "improved" if finding.improvements else "ok"


def row(finding: Finding) -> list[str]:
    both = (finding.before.seeds, finding.now)
    scores = map(number, finding.means or [typical(seeds, "score", finding.maximize) for seeds in both])
    speeds = [speed(finding, name) for name in SPEEDS]
    return [
        finding.before.problem,
        finding.before.optimizer,
        _result(finding),
        *scores,
        finding.change,
        number(finding.p_value, 2),
        f"{finding.survivors}" + f" of {len(finding.paired)}" * (finding.survivors < len(finding.paired)),
        *(f"{times[1] / times[0]:.2f}×" if times else "–" for times in speeds),
    ]


def _seeds(finding: Finding) -> str:
    if len(finding.culprits) == len(finding.paired):
        return "; on every seed" * bool(finding.now and finding.survivors)
    if len(finding.culprits) > _SEEDS_NAMED:
        worst = ", ".join(map(str, finding.culprits[:_SEEDS_NAMED]))
        return f"; on {len(finding.culprits)} of {len(finding.paired)} seeds, the worst being {worst}"
    return f"; on seed{'s' * (len(finding.culprits) > 1)} {', '.join(map(str, sorted(finding.culprits)))}"


def details(findings: list[Finding]) -> list[str]:
    lines = [(f, "; ".join(f.regressions) + _seeds(f)) for f in findings if f.regressions]
    lines += [(f, "; ".join(f.improvements)) for f in findings if f.improvements]
    lines += [(f, "; ".join(f.notes)) for f in findings if f.notes and not f.regressions]
    return [f"{f.before.optimizer} on {f.before.problem}: {text}" for f, text in lines]


def commands(findings: list[Finding]) -> list[str]:
    return [finding.command for finding in findings if finding.command]


def headline(findings: list[Finding]) -> str:
    noted = sum(bool(finding.notes and not finding.regressions) for finding in findings)
    doubts = f" {noted} passed with a doubt." * bool(noted)
    results = f"{len(findings)} result{'s' * (len(findings) > 1)}"
    if count := sum(bool(finding.regressions) for finding in findings):
        return f"Regression in {count} of {results}.{doubts}"
    hint = " Some improved: renew the baseline with `psgd-bench baseline`." * any(f.improvements for f in findings)
    return f"No regression in {results}.{doubts}{hint}"


def print_findings(suite: str, findings: list[Finding]) -> None:
    print_heading(suite, CAPTION)
    print_table(HEADER, map(row, findings), text_columns=(0, 1, 2))
    print()
    for line in details(findings):
        print_prose(line, indent="  ")
    if replays := commands(findings):
        print("\n  ".join([REPLAY, *map(harmless, replays)]))
    print_prose(headline(findings))


def _summary(suite: str, result: str, parts: list[str]) -> str:
    return "\n\n".join(filter(None, [f"### psgd-bench check: {markdown(suite)}", f"**{result}**", *parts])) + "\n"


def as_markdown(suite: str, findings: list[Finding]) -> str:
    parts = ["\n".join(f"- {markdown(line)}" for line in details(findings))]
    if replays := commands(findings):  # An indented block is literal, whatever a label holds.
        parts += [REPLAY, textwrap.indent("\n".join(replays), "    ")]
    table = markdown_table(HEADER, map(row, sorted(findings, key=lambda finding: not finding.regressions)))
    parts += ["<details><summary>All results</summary>", table, CAPTION, "</details>"]
    return _summary(suite, headline(findings), parts)


def _junit(suite: str, cases: list[ElementTree.Element]) -> str:
    counts = {"tests": str(len(cases))}
    counts |= {f"{tag}s": str(sum(case.find(tag) is not None for case in cases)) for tag in ("failure", "error")}
    root = ElementTree.Element("testsuites", counts)
    ElementTree.SubElement(root, "testsuite", counts, name=suite).extend(cases)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode", xml_declaration=True)
    # XML can't hold control characters, and tracebacks can.
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "?", text) + "\n"


def as_junit(suite: str, findings: list[Finding]) -> str:
    cases = [ElementTree.Element("testcase", classname=f.before.problem, name=f.before.optimizer) for f in findings]
    for finding, case in zip(findings, cases):
        if finding.regressions:
            failure = ElementTree.SubElement(case, "failure", message="; ".join(finding.regressions))
            failure.text = "\n".join(filter(None, [*details([finding]), finding.command, finding.error]))
        figures = ", ".join(map(": ".join, zip(HEADER[3:], row(finding)[3:])))
        ElementTree.SubElement(case, "system-out").text = "\n".join([figures, *finding.notes])
    return _junit(suite, cases)


def error_as_markdown(suite: str, cause: str) -> str:
    return _summary(suite, _UNFINISHED, [textwrap.indent(cause, "    ")])


def error_as_junit(suite: str, cause: str) -> str:
    case = ElementTree.Element("testcase", classname=suite, name="check")
    ElementTree.SubElement(case, "error", message=_UNFINISHED).text = cause
    return _junit(suite, [case])


def _medians(finding: Finding, seeds: list[Seed]) -> dict[str, Any]:
    return {name: finite_or_none(typical(seeds, name, finding.maximize)) for name in MEASURES}


def history_record(findings: list[Finding]) -> dict[str, list[dict[str, Any]]]:
    """A row for each finding, and in the same order, what its baseline had."""
    rows = [
        {"problem": f.before.problem, "optimizer": f.before.optimizer, "regressed": bool(f.regressions)}
        | _medians(f, f.now)
        | {"relative_time": typical(f.now + f.retimed, "relative_time")}
        | {"details": "; ".join(f.regressions + f.improvements + f.notes), "maximize": f.maximize}
        for f in findings
    ]
    return {"rows": rows, "baseline": [_medians(f, f.before.seeds) for f in findings]}
