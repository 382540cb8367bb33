"""A check's findings as rows, Markdown, JUnit XML, and a record for the history."""

import re
from typing import Any
from xml.etree import ElementTree

from psgd_bench.results.analysis.gate import Finding, typical
from psgd_bench.results.formatting import markdown, markdown_table, number
from psgd_bench.results.storage.records import finite_or_none

HEADER = ["problem", "optimizer", "result", "baseline", "now", "change", "p", "step time"]
MEASURES = ("score", "evaluations", "state_bytes", "relative_time")


def _result(finding: Finding) -> str:
    return "REGRESSED" if finding.regressions else "improved" if finding.improvements else "ok"


def row(finding: Finding) -> list[str]:
    both = (finding.before.seeds, finding.now)
    before, now = (typical(seeds, "relative_time") for seeds in both)
    scores = [number(typical(seeds, "score", finding.maximize)) for seeds in both]
    speed = f"{now / before:.2f}×" if before and now else "–"
    return [
        finding.before.problem,
        finding.before.optimizer,
        _result(finding),
        *scores,
        finding.change,
        number(finding.p_value, 2),
        speed,
    ]


def details(findings: list[Finding]) -> list[str]:
    lines = [(f, text) for f in findings for text in f.regressions] + [
        (f, text) for f in findings for text in f.improvements
    ]
    return [f"{f.before.optimizer} on {f.before.problem}: {text}" for f, text in lines]


def headline(findings: list[Finding]) -> str:
    if count := sum(bool(finding.regressions) for finding in findings):
        return f"Regression in {count} of {len(findings)} results."
    hint = " Some improved: renew the baseline with `psgd-bench baseline`." * any(f.improvements for f in findings)
    return f"No regression in {len(findings)} results.{hint}"


def as_markdown(suite: str, findings: list[Finding]) -> str:
    parts = [f"### psgd-bench check: {markdown(suite)}", f"**{headline(findings)}**"]
    parts.append("\n".join(f"- {markdown(line)}" for line in details(findings)))
    table = markdown_table(HEADER, map(row, sorted(findings, key=lambda finding: not finding.regressions)))
    parts += ["<details><summary>All results</summary>", table, "</details>"]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_junit(suite: str, findings: list[Finding]) -> str:
    counts = {"tests": str(len(findings)), "failures": str(sum(bool(f.regressions) for f in findings)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    cases = ElementTree.SubElement(root, "testsuite", counts, name=suite)
    for finding in findings:
        case = ElementTree.SubElement(
            cases, "testcase", classname=finding.before.problem, name=finding.before.optimizer
        )
        if finding.regressions:
            failure = ElementTree.SubElement(case, "failure", message="; ".join(finding.regressions))
            failure.text = finding.error or "\n".join(finding.regressions)
        ElementTree.SubElement(case, "system-out").text = ", ".join(map(": ".join, zip(HEADER[3:], row(finding)[3:])))
    ElementTree.indent(root)
    # XML can't hold control characters, and tracebacks can.
    return (
        re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "?", ElementTree.tostring(root, "unicode", xml_declaration=True)) + "\n"
    )


def history_rows(findings: list[Finding]) -> list[dict[str, Any]]:
    return [
        {"problem": f.before.problem, "optimizer": f.before.optimizer, "regressed": bool(f.regressions)}
        | {name: finite_or_none(typical(f.now, name, f.maximize)) for name in MEASURES}
        | {"details": "; ".join(f.regressions + f.improvements), "maximize": f.maximize}
        for f in findings
    ]
