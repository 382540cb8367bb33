"""The text of `psgd-bench list`."""

import contextlib
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path

from psgd_bench.common.names import match, unknown
from psgd_bench.runners.optimizers.registry import OPTIMIZERS, record_of
from psgd_bench.runners.optimizers.spaces import ROLE_RATES
from psgd_bench.suites import plugins
from psgd_bench.suites.errors import Place, SuiteError
from psgd_bench.suites.format.options import REQUIRED, as_json, constructor_options
from psgd_bench.suites.format.schema import (
    Item,
    ProblemSettings,
    Settings,
    YieldingProblemSettings,
    shipped_suites,
)
from psgd_bench.suites.registry import PROBLEMS


def _named(kind: str, name: str, valid: Iterable[str]) -> str:
    if found := match(name, valid):
        return found
    raise SuiteError(unknown(kind, name, valid))


def _columns(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<{max(map(len, rows))}}  {text}".rstrip() for name, text in rows.items())


def problems(name: str | None) -> str:
    if name is None:
        return _columns(
            {key: (plugins.load(ref, Path()).__doc__ or "").splitlines()[0] for key, ref in PROBLEMS.items()}
        )
    cls = plugins.load(PROBLEMS[_named("problem", name, PROBLEMS)], Path())
    options = {key: str(as_json(option.default)) for key, option in constructor_options(cls).items()}
    common = ", ".join(
        [
            *ProblemSettings.model_fields,
            *YieldingProblemSettings.model_fields,
            "tuning",
            "recipe",
            "sweep",
            "transfer",
            "optimizers",
        ]
    )
    return f"{inspect.getdoc(cls)}\n\n{_columns(options)}\n\nLike every problem, it also takes: {common}"


def _built_in_optimizers() -> str:
    extras = {key: f" (needs the {record.extra} extra)" if record.extra else "" for key, record in OPTIMIZERS.items()}
    return _columns({key: _class_name(key) + extras[key] for key in OPTIMIZERS})


def _class_name(name: str) -> str:
    record = record_of(name)
    return (record.base or record.reference).replace(":", ".") if name in OPTIMIZERS else name


def optimizers(name: str | None) -> str:
    if name is None:
        return _built_in_optimizers()
    import psgd
    from psgd_bench.runners.planning.choices import choose
    from psgd_bench.runners.planning.profiles import rate_range
    from psgd_bench.runners.planning.sources import Sources

    item, sources = Item(name, Place("list optimizers", 0)), Sources(Path.cwd())
    with contextlib.redirect_stdout(sys.stderr):  # The user's file may print.
        optimizer = sources.optimizer(name, item.place)
        known = {key: option for key, option in optimizer.known.items() if key != "parameter_roles"}
        required = [key for key, option in known.items() if option.default is REQUIRED]
        choices = None if required else choose(item, optimizer, known, {}, {}, True, sources)
    preset = optimizer.record.preset | optimizer.record.preset_for_length(Settings().steps, 0)
    options = {key: str(as_json(option.declared)) for key, option in known.items()}
    options |= dict.fromkeys(required, "required")
    options |= {key: f"{value} (preset)" for key, value in preset.items()}
    if "lr" in options:
        options["lr"] = "a grid tunes it from {:g} to {:g}".format(*rate_range(optimizer.name, optimizer.cls))
    if "dQ" in options:
        options["dQ"] += f" (one of {', '.join(psgd.geometries())})"
    head = f"{_class_name(optimizer.name)}\n\n{_columns(options) or 'It has no options.'}\n\n"
    if choices is None:
        return f"{head}Give it {', '.join(required)} in a suite, and `run --dry-run` shows what a budget tunes."
    where = {key: ", where the model has that role" * (key in ROLE_RATES) for key in choices.axes}
    space = _columns({key: f"{axis}{where[key]}" for key, axis in choices.axes.items()})
    notes = f"\n\nIt leaves these numbers as they are: {', '.join(choices.untuned)}" * bool(choices.untuned)
    if optimizer.name not in OPTIMIZERS:
        with contextlib.redirect_stdout(sys.stderr):
            kind = sources.profile(optimizer, choices.defaults, item).kind
        notes += f"\n\nIt steps most like {kind}, and its search starts from that one's settings."
    return f"{head}With a budget, it tunes:\n{space or 'nothing'}{notes}"


def suites(name: str | None) -> str:
    texts = {key: path.read_text("utf-8") for key, path in shipped_suites().items()}
    if name is None:
        return _columns({key: text.splitlines()[0].lstrip("# ") for key, text in texts.items()})
    return texts[_named("suite", name, texts)].rstrip()
