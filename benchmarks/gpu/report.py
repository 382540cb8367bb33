"""The file of results, in Markdown."""

import re
from collections.abc import Sequence

from benchmarks.gpu.records import Record
from benchmarks.gpu.running import PASSED, Part
from benchmarks.gpu.sizes import AIM, BATCH_TOKENS, SIZES

# The first error is at the start of a long output, and the summary at its end.
_LONGEST_OUTPUT = 40_000


def records_of(parts: Sequence[Part], kind: str) -> list[Record]:
    return [record for part in parts for record in part.records if record["kind"] == kind]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _milliseconds(record: Record, key: str) -> str:
    return f"{1000 * record[key]:,.2f}" if key in record else "–"


def _aim(steps: list[Record], trainings: list[Record], device: str) -> list[str]:
    lines = [f"## The aim: a step that adds under {AIM:.0%} to a batch of {BATCH_TOKENS:,} tokens"]
    ours = [step for step in steps if step["name"] == "psgd.Kron"]
    for training in trainings:
        line = (
            f"The {training['mode']} model's passes take {_milliseconds(training, 'seconds')} ms, scaled from "
            f"{_milliseconds(training, 'micro_seconds')} ms for {training['micro_tokens']:,} tokens in bfloat16."
        )
        own = [step for step in ours if step["width"] == training["width"]]
        default = [step for step in own if (step["mode"], step["precision"]) == ("plain", "float32")]
        for label, among in (("As it comes", default), ("At its quickest", own)):
            if step := min(among, key=lambda step: step["seconds"], default=None):
                share = step["seconds"] / training["seconds"]
                verdict = "no verdict in a rehearsal" if device == "cpu" else "met" if share < AIM else "missed"
                line += f" {label} ({step['mode']}, {step['precision']}), `Kron` adds {share:.2%}: **{verdict}**."
        lines.append(line)
    return lines if trainings else [*lines, "The training was not timed."]


def _steps(steps: list[Record], trainings: list[Record], device: str, probability: float) -> list[str]:
    lines = []
    for width, layers in SIZES[device].layers.items():
        passes = [training for training in trainings if training["width"] == width]
        header = ["Optimizer", "Run", "Precision", "With a fit", "Without", f"Mean, if {probability:g} of steps fit"]
        rows = [
            [step[key] for key in ("name", "mode", "precision")]
            + [_milliseconds(step, key) for key in ("fitting", "other", "seconds")]
            + [f"{step['seconds'] / training['seconds']:.2%}" for training in passes]
            for step in steps
            if step["width"] == width
        ]
        if rows:
            lines.append(f"## Milliseconds for a step: width {width}, depth {layers}")
            lines.append(_table(header + [f"Adds to the {training['mode']} model" for training in passes], rows))
    return lines


def _suite(records: list[Record]) -> list[str]:
    rows = [[x["name"], str(x["steps"]), str(x["seeds"]), f"{x['first']:.3f}", f"{x['last']:.3f}"] for x in records]
    header = ["Optimizer", "Steps", "Seeds", "First validation loss", "Last"]
    return ["## The `llama` suite, untuned", _table(header, rows)] if rows else []


def _count_of_tests(part: Part) -> str:
    return "".join(re.findall(r"(?m)^=+ (\d+ \w+.*) in [\d.]+s.* =+$", part.output)[-1:])


def _output(part: Part) -> str:
    text, half = part.output.strip(), _LONGEST_OUTPUT // 2
    return f"````\n{text if len(text) <= _LONGEST_OUTPUT else text[:half] + ' […] ' + text[-half:]}\n````"


def summary(parts: Sequence[Part], device: str, probability: float) -> str:
    steps, trainings = records_of(parts, "step"), records_of(parts, "training")
    passed = sum(part.status == PASSED for part in parts)
    lines = [
        "# A rehearsal on the CPU, at tiny sizes and without CUDA graphs" if device == "cpu" else "# A run on a GPU",
        f"{passed} of {len(parts)} parts passed.",
        *_aim(steps, trainings, device),
        *_steps(steps, trainings, device, probability),
        *_suite(records_of(parts, "suite")),
        "## Parts",
        _table(
            ["Part", "Outcome", "Seconds", "Tests"],
            [[part.name, part.status, f"{part.seconds:.0f}", _count_of_tests(part)] for part in parts],
        ),
    ]
    if absent := [peer["name"] for peer in records_of(parts, "peer") if not peer["is_installed"]]:
        lines.append(f"These peers are not installed: {', '.join(absent)}.")
    return "\n\n".join(lines) + "\n"


def details(parts: Sequence[Part]) -> str:
    lines = ["## The machine"]
    lines += [f"{name}: {x}" for facts in records_of(parts, "machine") for name, x in facts.items() if name != "kind"]
    lines += [f"Unmet requirement: {record['text']}" for record in records_of(parts, "unmet")]
    for part in parts:
        if part.status != PASSED and part.output:
            lines += [f"## {part.name}: {part.status}", _output(part)]
    return "\n\n".join(lines) + "\n"
