"""The psgd-bench command. Each command imports what it needs when it runs, so --help is instant."""

import contextlib
import io
import json
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Iterator
from enum import IntEnum, StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:
    from psgd_bench.results.analysis.study import Study

# typer's help in boxes shows Python's types, as in <bool> beside every flag.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class _Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """An argument goes by its metavar alone, where typer would add its type, as in SUITE <str>."""
        for kind in ("argument", "option"):
            rows = [
                (each.metavar if kind == "argument" else record[0], record[1])
                for each in self.get_params(ctx)
                if each.param_type_name == kind and (record := each.get_help_record(ctx))
            ]
            if rows:
                with formatter.section(f"{kind.capitalize()}s"):
                    formatter.write_dl(rows)


_command = partial(app.command, cls=_Command)


class Exit(IntEnum):
    REGRESSION = 1
    BAD_INPUT = 2
    TRIAL_FAILED = 3
    # Something couldn't be written or reached, or the harness itself crashed.
    BROKE_OFF = 4
    INTERRUPTED = 130


class _Regression(Exception):
    """The only way to exit code 1."""


Device = StrEnum("Device", "auto cpu cuda")
WandbMode = StrEnum("WandbMode", "online offline disabled")
Kind = StrEnum("Kind", "problems optimizers suites")
Table = StrEnum("Table", "trials curves summary")
Format = StrEnum("Format", "csv json markdown latex")

SuiteArgument = Annotated[str, typer.Argument(metavar="SUITE", help="A suite file, or the name of a shipped suite.")]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a run.")]
LabelArgument = Annotated[str, typer.Argument(metavar="LABEL", help="A contestant's label.")]
ProblemOption = Annotated[str | None, typer.Option(metavar="LABEL", help="The problem, if the suite has several.")]
OutOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Where results go. By default, runs/NAME.")]
WorkersOption = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, max=1024, help="Worker processes. By default, one a core, up to 8, or one a GPU."),
]
DeviceOption = Annotated[Device, typer.Option(help="auto takes CUDA if there is any, unless every problem is tiny.")]
OnlyOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LABEL", help="Show only this contestant or sweep. It can be repeated, and changes no rank or verdict."
    ),
]
DetailsOption = Annotated[
    bool, typer.Option("--details", help="Also print the tuned settings, the costs and each verdict's figures.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
WandbOption = Annotated[WandbMode | None, typer.Option(help="Overrides WANDB_MODE, `wandb offline` and the suite.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"psgd-bench {version('psgd-bench')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tune, compare and track optimizers."""


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def _make_folder_for(option: str, path: Path | None) -> None:
    """Before the work, so that a bad path costs none of it."""
    from psgd_bench.suites.errors import SuiteError

    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SuiteError(f"{option}: can't make the folder of {path}: {error.strerror}") from None


def _say_errors(study: "Study") -> int:
    """Returns how many trials failed."""
    from psgd_bench.results.text.commands import trial_by_id
    from psgd_bench.results.text.terminal import harmless, wrapped

    failed = [(entry, run) for entry, run in study.runs() if not run.outcome.finished]
    errors = {(run.outcome.error or "").strip().rpartition("\n")[2]: (entry, run) for entry, run in failed}
    for entry, run in list(errors.values())[:3]:
        _say("\n" + wrapped(f"{entry.label} on {entry.problem}, seed {run.trial.seed}:"))
        _say("\n".join(map(harmless, (run.outcome.error or "").splitlines())))
        _say("To run it again:\n  " + harmless(trial_by_id(study, entry.problem, entry.label, run.id)))
    if failed:
        command = f"psgd-bench export {_typed(study.store.folder)} --table trials"
        trials = f"{len(failed)} trial{'s' * (len(failed) > 1)}"
        _say(wrapped(f"{trials} failed or timed out; `{command}` has every error."))
    return len(failed)


def _typed(folder: Path) -> str:
    from psgd_bench.results.text.commands import path_argument

    return shlex.quote(path_argument(folder))


def _print_results(folder: Path, details: bool) -> int:
    """Returns how many trials failed. Their errors come before the answer, so that it stays on the screen."""
    from psgd_bench.results.analysis.study import Study
    from psgd_bench.results.storage.store import Store
    from psgd_bench.results.text.printout import Printout
    from psgd_bench.results.text.terminal import wrapped

    with Store(folder) as store:
        study = Study(store)
        printout = Printout(study, details)
        printout.print_tables()
        sys.stdout.flush()
        failures = _say_errors(study)
        printout.print_answer()
        sys.stdout.flush()
    if not details:
        _say(wrapped(f"settings and costs: `psgd-bench show {_typed(folder)} --details`", "  "))
    return failures


@_command(context_settings={"allow_extra_args": True})
def run(
    context: typer.Context,
    suite: SuiteArgument,
    out: OutOption = None,
    workers: WorkersOption = None,
    device: DeviceOption = Device.auto,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    wandb: WandbOption = None,
    no_stack: Annotated[bool, typer.Option("--no-stack", help="Run every trial alone, as a plain loop.")] = False,
    no_report: Annotated[bool, typer.Option("--no-report", help="Skip the figures and report.html.")] = False,
    rerun: Annotated[bool, typer.Option("--rerun", help="Run stored trials again, and replace damaged ones.")] = False,
    reuse: Annotated[
        list[Path] | None, typer.Option(metavar="DIR...", help="Also take matching trials from these folders.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Validate, and show what would run.")] = False,
    details: DetailsOption = False,
) -> None:
    """Tune and compare a suite's optimizers. Stored trials are reused, so a stopped run continues.

    The tables, the warnings and the answer go to standard output. Progress and trials' errors go to standard error.
    """
    from psgd_bench.results.storage.folder import REPORT
    from psgd_bench.runners.folders import default_folder
    from psgd_bench.runners.session import preview_suite, run_suite
    from psgd_bench.suites import load_suite
    from psgd_bench.suites.data import downloads

    if context.args and not reuse:
        context.fail(f"Got unexpected extra arguments: {' '.join(context.args)}")
    loaded, others = load_suite(suite), [*(reuse or []), *map(Path, context.args)]
    folder = out or default_folder(loaded)
    if dry_run:
        try:
            with downloads.dry_run():
                lines = preview_suite(loaded, folder, device.value, rerun, scheduler is not None, others, not no_stack)
        except downloads.WouldDownload as missing:
            lines = [*missing.args, "Nothing was downloaded. Checking the rest and counting the trials need that data."]
        print("\n".join(lines))
        return
    run_suite(
        loaded,
        folder,
        workers=workers,
        device=device.value,
        scheduler=scheduler,
        wandb=wandb,
        stack=not no_stack,
        report=not no_report,
        rerun=rerun,
        reuse=others,
    )
    failures = _print_results(folder, details)
    if not no_report:
        _say(f"report: {folder / REPORT}")
    if failures:
        raise typer.Exit(Exit.TRIAL_FAILED)


@_command()
def show(folder: FolderArgument, details: DetailsOption = False) -> None:
    """Print the answer of a run again, without training. It exits 0 even if trials failed."""
    _print_results(folder, details)


@contextlib.contextmanager
def _debugging(pdb: bool) -> Iterator[None]:
    """Shows the traceback of an error in the user's code. A mistake in the suite is still reported as that."""
    from psgd_bench.results.storage.errors import StoreError
    from psgd_bench.suites.errors import SuiteError
    from psgd_bench.suites.plugins.importing import user_files

    try:
        yield
    except Exception as error:
        is_input = isinstance(error, SuiteError | StoreError)
        cause = error.__context__ if is_input else error
        frames = traceback.extract_tb(cause.__traceback__) if cause else []
        if cause and (not is_input or any(frame.filename in user_files for frame in frames)):
            traceback.print_exception(cause)
            if pdb:
                from pdb import post_mortem

                post_mortem(cause.__traceback__)
        if is_input:
            raise
        raise typer.Exit(Exit.TRIAL_FAILED) from None


@_command()
def trial(
    suite: SuiteArgument,
    label: LabelArgument,
    problem: ProblemOption = None,
    seed: Annotated[int | None, typer.Option(min=0, max=10**9, metavar="N", help="The seed. By default, 0.")] = None,
    trial_id: Annotated[
        str | None,
        typer.Option("--id", metavar="TRIAL", help="Replay this stored trial, named as in the table `trials`."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change an option or a key, as in lr=0.01, steps=50 or clip=1. It can be repeated. KEY is looked for "
            "on the optimizer, the recipe and the problem, in that order; problem.KEY and recipe.KEY choose. A tuned "
            "setting of a role or a group goes by its name in the results, as in lr_scale@head=2.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The results with the tuned settings. By default, runs/NAME.")
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Write the model's state_dict, as it was scored."),
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger at an error.")] = False,
    device: DeviceOption = Device.auto,
) -> None:
    """Run one trial in this process. It has the tuned settings and a real traceback, and nothing is stored.

    It says whether the stored trial ended the same. If --set gives a value for each tuned option, it needs no results.

    Workers run with PYTHONHASHSEED=0. Set that too if your code depends on the order of a set of strings.
    """
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # As in a worker.
    from psgd_bench.runners import replay
    from psgd_bench.runners.folders import default_folder
    from psgd_bench.suites import load_suite
    from psgd_bench.suites.variables import scrub_output

    scrub_output()
    loaded, target = load_suite(suite), save and save.absolute()
    _make_folder_for("--save", save)
    request = replay.Request(label, problem, seed, trial_id, assignments or [], device.value)
    show = partial(print, flush=True)
    with contextlib.chdir("."):
        with _debugging(pdb):
            prepared = replay.prepare(loaded, out or default_folder(loaded), request)
            solo = None if prepared.entry.problem.is_script else replay.train(prepared, show)
        if solo is None and not replay.run_script(prepared, show, target, pdb):
            raise typer.Exit(Exit.TRIAL_FAILED)
        if solo and target:
            replay.save_model(solo, target)
        if target:
            _say(f"Wrote {save}")


@_command()
def settings(folder: FolderArgument, label: LabelArgument, problem: ProblemOption = None) -> None:
    """Print a contestant's tuned settings as Python. That defines make_optimizer(model), with its groups."""
    from psgd_bench.results.analysis.study import Study
    from psgd_bench.results.storage.store import Store
    from psgd_bench.runners.settings import settings_code

    with Store(folder) as store, contextlib.redirect_stdout(sys.stderr):  # The user's files may print.
        code = settings_code(Study(store), label, problem)
    print(code)


@_command("list")
def list_(
    kind: Annotated[Kind, typer.Argument(metavar="KIND", help="problems, optimizers or suites.")],
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Show the options of this, or of FILE.py:Name.")
    ] = None,
) -> None:
    """List the built-in problems, optimizers or suites."""
    from psgd_bench.runners import catalogue

    listings = {"problems": catalogue.problems, "optimizers": catalogue.optimizers, "suites": catalogue.suites}
    print(listings[kind.value](name))


@_command()
def init(file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it.")] = Path("suite.yaml")) -> None:
    """Write a commented suite to start from."""
    from psgd_bench.suites.errors import SuiteError
    from psgd_bench.suites.format.schema import TEMPLATE

    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as stream:
            stream.write(TEMPLATE.read_bytes())
    except OSError as error:
        raise SuiteError(f"can't create {file}: {error.strerror}") from None
    _say(f"Wrote {file}. Run it with: psgd-bench run {file}")


@_command()
def report(folder: FolderArgument, only: OnlyOption = None) -> None:
    """Draw the figures and report.html from stored results."""
    from psgd_bench.results import load_results

    _say(f"report: {load_results(folder).report(only)}")


@_command()
def plot(
    folder: FolderArgument,
    kind: Annotated[
        str,
        typer.Argument(
            metavar="KIND",
            help="curves, finals, wins, sensitivity, tuning, scaling, profiles, power_law, ladder, ablation or "
            "diagnostics.",
        ),
    ],
    to: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="A .pdf, .svg or .png.")],
    problem: ProblemOption = None,
    only: OnlyOption = None,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="For curves and finals, a metric in place of the score. For ladder, gap or speedup. For ablation, "
            "the score whose problems to show. For diagnostics, a quantity such as weight_rms, or a curve such as "
            "update_rms/hidden.",
        ),
    ] = None,
    x: Annotated[
        str | None,
        typer.Option("--x", metavar="AXIS", help="steps, evaluations or seconds. For sensitivity, a tuned setting."),
    ] = None,
    scale: Annotated[str | None, typer.Option(metavar="NAME", help="automatic, linear, log or log-log.")] = None,
    seeds: Annotated[bool, typer.Option("--seeds", help="For curves: each seed in place of their range.")] = False,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="In inches, such as 3.25x2.4.")] = None,
) -> None:
    """Write one figure for a paper, at exactly the size asked for.

    Its text has 6.5 to 8 points if you include it unscaled. Without --size, it is 5.5 inches wide and as high as it
    needs. A PDF embeds TrueType fonts, an SVG has its text as outlines, and a PNG has 300 dots an inch. Labels are
    printed as they are, never as TeX.

    A ladder shows speed-ups if the suite has them, and else gaps. If there are several ladders, --problem names one.
    """
    from psgd_bench.results import load_results
    from psgd_bench.results.report.plot import cautions, parsed_size, write_figure

    inches = None if size is None else parsed_size(size)
    results = load_results(folder)
    figure = results.plot(kind, problem=problem, only=only, metric=metric, x=x, size=inches, scale=scale, seeds=seeds)
    write_figure(figure, to)
    _say("\n".join([*(f"warning: {line}" for line in cautions(figure)), f"Wrote {to}"]))


@_command()
def status(folder: FolderArgument, as_json: JsonOption = False) -> None:
    """Show how far a run is, from another terminal, or how it ended.

    It can't hold the run up, and exits 0 in every state. Until a new folder's suite has loaded, it exits 2.

    The fields and states of --json are explained by Python's help on psgd_bench.results.storage.status.Status.
    """
    from psgd_bench.results.text.status import status_of, status_text

    found = status_of(folder)
    print(found.as_json() if as_json else status_text(found))


@_command()
def compare(
    folder: FolderArgument,
    a: Annotated[str, typer.Argument(metavar="A", help="A contestant's label.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another label.")],
    as_json: JsonOption = False,
) -> None:
    """Say whether A is better than B, and at what cost."""
    from psgd_bench.results.analysis.study import Study
    from psgd_bench.results.storage.store import Store
    from psgd_bench.results.text import compare as comparison

    with Store(folder) as store:
        rows = comparison.compare(Study(store), a, b)
    print(json.dumps(rows, indent=1) if as_json else "\n\n".join(map(comparison.paragraph, rows)))


@_command()
def export(
    folder: FolderArgument,
    table: Annotated[
        Table, typer.Option(help="A row is a trial, a measurement, or a contestant on a problem.")
    ] = Table.summary,
    format: Annotated[Format, typer.Option(help="markdown and latex are for the summary.")] = Format.csv,
    pivot: Annotated[
        bool, typer.Option("--pivot", help="One table of scores, with a column for each problem, for a paper.")
    ] = False,
) -> None:
    """Print a table of the suite as last run in DIR.

    The columns are explained by Python's help on psgd_bench.results.Results. A number that isn't finite or wasn't
    measured is null in JSON, and empty in CSV. In CSV, text that a spreadsheet would run as a formula gets a leading
    apostrophe.
    """
    from psgd_bench.results.analysis.study import Study
    from psgd_bench.results.storage.store import Store
    from psgd_bench.results.text import export as exporting

    with Store(folder) as store:
        exporting.export(Study(store), table.value, format.value, sys.stdout, pivot)


@_command()
def baseline(
    suite: SuiteArgument,
    to: Annotated[Path, typer.Option(metavar="FILE", help="The baseline to write.")],
    out: OutOption = None,
    workers: WorkersOption = None,
    device: DeviceOption = Device.auto,
    reserve: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=1000,
            help="Further seeds to record, which `check` runs when in doubt. More find smaller changes, and 0 is the "
            "quickest. By default, at least 3 times the suite's.",
        ),
    ] = None,
) -> None:
    """Tune a suite, and freeze its results for `check`. Those are its settings, scores and costs.

    Make it on an idle machine, as its own noise stays in every check. Of a range of seeds, it runs the `max`.
    """
    from psgd_bench.runners.folders import default_folder
    from psgd_bench.runners.regression import make_baseline
    from psgd_bench.suites import load_suite

    loaded = load_suite(suite)
    if errors := make_baseline(loaded, to, out or default_folder(loaded), workers, device.value, reserve):
        _say("\n".join([*errors, f"Trials failed, so {to} was not written."]))
        raise typer.Exit(Exit.TRIAL_FAILED)
    _say(f"Wrote {to}")


@_command()
def check(
    suite: SuiteArgument,
    baseline: Annotated[Path, typer.Option(metavar="FILE", help="Made by `psgd-bench baseline`.")],
    out: OutOption = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write JUnit XML here.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write a summary here.")] = None,
    workers: WorkersOption = None,
    device: DeviceOption = Device.auto,
    wandb: WandbOption = None,
    thorough: Annotated[
        bool,
        typer.Option("--thorough", help="Always run the reserve seeds, to find a fault that spares the suite's own."),
    ] = False,
) -> None:
    """Exit 1 if scores or costs got worse than a baseline's. Its settings are run afresh.

    It exits 2 if the suite no longer matches the baseline. A constructor's defaults are not frozen, so changing one is
    checked like any change to the code. Each check is recorded in --out with its git commit, for `history`.
    """
    from psgd_bench.results.text import check_output
    from psgd_bench.runners import regression
    from psgd_bench.runners.folders import default_folder
    from psgd_bench.suites import load_suite
    from psgd_bench.suites.variables import scrubbed

    def write_reports(xml: str, summary: str) -> None:
        for path, text in ((junit, xml), (markdown, summary)):
            if path:
                path.write_text(text, "utf-8")

    for option, path in (("--junit", junit), ("--markdown", markdown)):
        _make_folder_for(option, path)
    write_reports("", "")  # If this check is killed, an earlier one's pass must not stand for it.
    try:
        loaded = load_suite(suite)
        folder = out or default_folder(loaded)
        findings = regression.check(loaded, baseline, folder, workers, device.value, wandb, thorough)
    except Exception as error:
        cause = scrubbed(str(error) or type(error).__name__)
        write_reports(check_output.error_as_junit(suite, cause), check_output.error_as_markdown(suite, cause))
        raise
    check_output.print_findings(loaded.name, findings)
    write_reports(check_output.as_junit(loaded.name, findings), check_output.as_markdown(loaded.name, findings))
    if any(finding.regressions for finding in findings):
        raise _Regression


@_command()
def history(folder: FolderArgument) -> None:
    """Tabulate and plot scores and costs over the checks in DIR.

    They are in the order of their commits, so it also reads well after `git bisect run`. In a shallow clone, the order
    is that of the commits' dates.
    """
    from psgd_bench.results.report.history import CAPTION, HEADER, history_tables, in_commit_order, plot_history
    from psgd_bench.results.storage.errors import StoreError
    from psgd_bench.results.storage.folder import FIGURES
    from psgd_bench.results.storage.store import Store
    from psgd_bench.results.text.terminal import print_heading, print_table

    with Store(folder) as store:
        checks = in_commit_order(store.checks())
    if not checks:
        raise StoreError(f"{folder} has no recorded checks; `psgd-bench check --out {folder}` records them")
    for problem, rows in history_tables(checks):
        print_heading(problem, CAPTION)
        print_table(HEADER, rows, range(4))
    for path in plot_history(checks, folder / FIGURES):
        _say(f"figure: {path}")


@_command()
def sync(
    folder: FolderArgument,
    project: Annotated[
        str | None, typer.Option(metavar="NAME", help="The W&B project, instead of the suite's.")
    ] = None,
    entity: Annotated[
        str | None, typer.Option(metavar="NAME", help="The W&B team or user, instead of the suite's.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=1, help="How long to wait for each answer.")
    ] = None,
) -> None:
    """Upload the stored trials and checks that W&B doesn't have yet.

    It also uploads a folder that was run offline or without W&B. An interrupted upload continues, and a second `sync`
    adds nothing. A new label makes a new run.
    """
    from psgd_bench.results import load_results
    from psgd_bench.runners import tracking
    from psgd_bench.runners.folders import exclusive_store

    with exclusive_store(load_results(folder).folder) as store:
        if tracking.sync(store, {"project": project, "entity": entity, "timeout": timeout}):
            raise typer.Exit(Exit.BROKE_OFF)


class _Output(io.FileIO):
    """A standard stream that may be closed by its reader, as by `| head`. The exit code must stay the command's own."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _reopened(stream: TextIO) -> TextIO:
    if stream not in (sys.__stdout__, sys.__stderr__):  # A caller in this process has redirected it.
        return stream
    raw = _Output(stream.fileno(), "w", closefd=False)
    by_line = stream is sys.stderr or stream.isatty() or bool(os.environ.get("PYTHONUNBUFFERED"))
    return io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "backslashreplace", line_buffering=by_line)


def _explain(error: BaseException) -> Exit:
    from psgd_bench.results.storage.errors import StoreError, WriteError
    from psgd_bench.suites.errors import SuiteError

    if isinstance(error, SuiteError | StoreError | WriteError | OSError):
        _say(f"error: {error}")
        return Exit.BAD_INPUT if isinstance(error, SuiteError | StoreError) else Exit.BROKE_OFF
    traceback.print_exception(error)
    _say("error: psgd-bench crashed. This is a fault of its own, and says nothing of your optimizer.")
    return Exit.BROKE_OFF


def main() -> None:
    """Exit code 1 is for a regression alone, though Python and typer both use it for their own failures."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, _interrupt)
    code: int = Exit.BROKE_OFF
    try:
        try:
            sys.stdout, sys.stderr = _reopened(sys.stdout), _reopened(sys.stderr)
            app()
        finally:
            sys.stdout.flush()
    except _Regression:
        code = Exit.REGRESSION
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) and stop.code != Exit.REGRESSION else Exit.BROKE_OFF
    except Exception as error:
        try:
            code = _explain(error)
        except Exception:  # The installation is broken, or there is nowhere to write.
            with contextlib.suppress(Exception):
                traceback.print_exc()
    sys.exit(code)


def _interrupt(*_: object) -> None:
    os.write(2, b"\nInterrupted. The same command continues.\n")
    sys.exit(Exit.INTERRUPTED)


if __name__ == "__main__":
    main()
