"""docs/reference.md names all that the code offers, and nothing else."""

import importlib
import inspect
import re

import pytest
import typer.main
from harness_tools import ROOT
from ruamel.yaml import YAML

from psgd_bench import cli
from psgd_bench.results.analysis.tables import COLUMNS
from psgd_bench.results.report.plot import KINDS
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.planning import scripts
from psgd_bench.suites import DatasetProblem, Problem
from psgd_bench.suites.format import schema
from psgd_bench.suites.registry import PROBLEMS
from psgd_bench.suites.roles import ROLES

PAGE = (ROOT / "docs/reference.md").read_text("utf-8")


def section(heading):
    return re.search(rf"(?ms)^#+ {heading}\n(.*?)(?=^#+ |\Z)", PAGE)[1]


def rows(text, table=0):
    lines = re.findall(r"(?m)(?:^\|.*\n)+", text)[table].splitlines()[2:]
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]


def quoted(text):
    return re.findall(r"`(.+?)`", text)


def named(heading, table=0):
    """What the first column quotes, with the rest of its row."""
    return {name: rest for first, *rest in rows(section(heading), table) for name in quoted(first)}


def fields(*models):
    return {name for model in models for name in model.model_fields}


def test_commands_with_their_arguments_and_options():
    expected = {}
    for name, command in typer.main.get_command(cli.app).commands.items():
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        options = [each.opts[0] for each in command.params if each.param_type_name == "option"]
        expected[" ".join([name, *arguments])] = options
    assert {usage: quoted(options) for usage, (_, options) in named("Commands").items()} == expected


def test_exit_codes():
    assert [int(code) for code, _ in rows(section("Commands"), 1)] == [0, *cli.Exit]


@pytest.mark.parametrize(
    ("heading", "model", "blocks"),
    [
        ("Suite keys", schema.Settings, schema.BLOCKS),
        ("Tuning", schema.Tuning, []),
        ("Recipes", schema.RecipeSettings, ["groups"]),
    ],
)
def test_keys_with_their_defaults(heading, model, blocks):
    documented = {
        key: YAML(typ="safe").load(default.strip("`")) for key, (default, _) in named(heading).items() if default
    }
    defaults = {key: field.default for key, field in model.model_fields.items() if field.default not in (None, [])}
    assert named(heading).keys() == fields(model) | set(blocks) and documented == defaults


@pytest.mark.parametrize(("key", "model"), [("wandb", schema.Wandb), ("tolerances", schema.Tolerances)])
def test_keys_of_a_block(key, model):
    assert set(quoted(named("Suite keys")[key][1])) == fields(model)


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        (
            "On a problem",
            fields(schema.ProblemSettings, schema.YieldingProblemSettings)
            | {"tuning", "recipe", "sweep", "transfer", "optimizers"},
        ),
        (
            "On an optimizer",
            fields(schema.OptimizerSettings, schema.YieldingOptimizerSettings)
            | {"lr", "lr_scale@embedding", "lr_scale@head", "recipe", "sweep", "tune", "ablate"},
        ),
        ("Scripts", scripts._OF_THE_SCRIPT),
        ("Built-in optimizers", OPTIMIZERS),
        ("Shipped suites", schema.shipped_suites()),
        ("Figures", KINDS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names(heading, names):
    assert named(heading).keys() == set(names)


def test_the_last_four_rows_of_optimizers_need_the_extra():
    last = {name for first, _ in rows(section("Built-in optimizers"))[-4:] for name in quoted(first)}
    assert last == {name for name, record in OPTIMIZERS.items() if record.extra}


def test_roles_and_problems():
    assert set(quoted(section("Roles").partition(".")[0])) == set(ROLES)
    assert {name for first, _ in rows((ROOT / "docs/data.md").read_text("utf-8")) for name in quoted(first)} == {
        *PROBLEMS
    }


def test_columns():
    assert {table: quoted(columns) for table, (columns,) in named("Tables").items()} == COLUMNS


def arguments_of(function):
    return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]


def written(name, member):
    """As the page writes it: a function with its arguments."""
    if not inspect.isfunction(member):
        return name
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in arguments_of(member)]
    return f"{name}{inspect.Signature(bare)}"


@pytest.mark.parametrize(("package", "more"), [("runners", ["NorMuon", "KLSOAP"]), ("results", []), ("suites", [])])
def test_public_names_with_their_arguments(package, more):
    module = importlib.import_module(f"psgd_bench.{package}")
    documented = {name for of, names, _ in rows(section("Python")) if of == f"`{package}`" for name in quoted(names)}
    assert documented == {written(name, inspect.unwrap(getattr(module, name))) for name in [*module.__all__, *more]}


def test_members_of_problems():
    def members(cls):
        return {written(name, member) for name, member in vars(cls).items() if not name.startswith("_")}

    assert named("Problem classes").keys() == members(Problem)
    assert named("Problem classes", 1).keys() == members(DatasetProblem) - members(Problem)
