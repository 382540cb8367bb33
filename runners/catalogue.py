"""The text of `psgd-bench list`."""

import inspect
from collections.abc import Iterable
from pathlib import Path

from psgd_bench.common.names import match, unknown
from psgd_bench.runners.optimizers.axes import Axis
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.suites import plugins
from psgd_bench.suites.errors import SuiteError, needs_extra
from psgd_bench.suites.format.options import as_json, constructor_options
from psgd_bench.suites.format.schema import (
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
            "optimizers",
        ]
    )
    return f"{inspect.getdoc(cls)}\n\n{_columns(options)}\n\nLike every problem, it also takes: {common}"


def _extent(axis: Axis) -> str:
    return "{:g} to {:g}".format(*axis.values) if axis.scale else " or ".join(map(str, axis.values))


def optimizers(name: str | None) -> str:
    if name is None:
        extras = {
            key: f" (needs the {record.extra} extra)" if record.extra else "" for key, record in OPTIMIZERS.items()
        }
        return _columns({key: record.reference.replace(":", ".") + extras[key] for key, record in OPTIMIZERS.items()})
    import psgd
    from psgd_bench.runners.planning.options import optimizer_options

    record = OPTIMIZERS[_named("optimizer", name, OPTIMIZERS)]
    try:
        known = optimizer_options(plugins.load(record.reference, Path()))
    except ModuleNotFoundError:
        raise SuiteError(needs_extra(name, record.extra or "")) from None
    preset = record.preset | record.preset_for_length(Settings().steps, 0)
    options = {
        key: f"{preset[key]} (preset)" if key in preset else str(as_json(o.default))
        for key, o in known.items()
        if key != "parameter_roles"
    }
    options["lr"] = "tuned from {:g} to {:g}".format(*record.lr_range)
    if "dQ" in options:
        options["dQ"] += f" (one of {', '.join(psgd.geometries())})"
    space = {key: _extent(axis) for key, axis in ({"lr": record.lr_axis} | record.space).items()}
    return f"{record.reference.replace(':', '.')}\n\n{_columns(options)}\n\nWith a budget, it tunes:\n{_columns(space)}"


def suites(name: str | None) -> str:
    texts = {key: path.read_text("utf-8") for key, path in shipped_suites().items()}
    if name is None:
        return _columns({key: text.splitlines()[0].lstrip("# ") for key, text in texts.items()})
    return texts[_named("suite", name, texts)].rstrip()
