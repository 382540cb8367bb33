"""The Python that `psgd-bench settings` prints: a contestant's optimizer, as its final trials built it."""

import keyword
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from psgd._harness import criterion
from psgd_bench.common.names import OWN, SCRIPT, chosen_label
from psgd_bench.common.references import REFERENCE, mapped, names_in
from psgd_bench.results.analysis.caveats import warnings_by_entry
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.formatting import number
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.optimizers.conventions import constructor_parameters, takes_roles
from psgd_bench.runners.optimizers.registry import OPTIMIZERS, record_of
from psgd_bench.runners.training.building import Classes, group_arguments, optimizer_arguments
from psgd_bench.runners.training.parts import load_classes
from psgd_bench.suites import plugins
from psgd_bench.suites.plugins import homes

_INDENT = "    "
_FOR_A_SCRIPT = [
    "Don't let your schedule overwrite these rates or the momentum. So give OneCycleLR",
    '  max_lr=[group["lr"] for group in optimizer.param_groups], cycle_momentum=False',
]


@dataclass
class _Code:
    """Text that is Python already."""

    text: str

    def __repr__(self) -> str:
        return self.text


def _looked_up(text: str) -> str | _Code:
    """Text with variables, as the expression that reads them."""
    if not names_in(text):
        return text
    pieces = REFERENCE.split(text)
    pieces[::2] = [piece and repr(piece.replace("$${", "${")) for piece in pieces[::2]]
    pieces[1::2] = [f"os.environ[{name!r}]" for name in pieces[1::2]]
    return _Code(" + ".join(filter(None, pieces)))


def _literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        items = ", ".join(map(_literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return repr(value)


class _Imports:
    """The lines that reach classes and files, wherever the code is run from."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.modules = {"torch"}  # It also names dtypes.
        self.ours: set[str] = set()
        self.lines: dict[str, None] = {}

    def _add_to_path(self, folder: Path) -> None:
        self.modules.add("sys")
        self.lines[f"sys.path.insert(0, {str(folder)!r})"] = None

    def module(self, source: str) -> str:
        """An expression for the module `file.py` or `package.module`."""
        if source.endswith(".py"):
            path = (self._folder / os.path.expanduser(source)).resolve()
            self._add_to_path(path.parent)
            source = path.stem
            is_importable = source.isidentifier() and not keyword.iskeyword(source) and source not in homes.OURS
            if not is_importable or homes.find_installed(source) or f"import {source}" in self.lines:
                self.modules |= {"runpy", "types"}
                name = f"module_{len(self.lines)}"
                self.lines[f"{name} = types.SimpleNamespace(**runpy.run_path({str(path)!r}))"] = None
                return name
        elif source.partition(".")[0] in ("torch", *homes.OURS) or homes.find_installed(source.partition(".")[0]):
            self.modules.add("torch" if source == "torch.optim" else source)
            return source
        else:
            self._add_to_path(self._folder)
        self.lines[f"import {source}"] = None
        return source

    def cls(self, name: str) -> _Code:
        source, _, member = record_of(name).reference.rpartition(":")
        if name in OPTIMIZERS and source.startswith("psgd_bench.runners."):
            self.ours.add(member)
            return _Code(member)
        return _Code(f"{self.module(source)}.{member}")

    def text(self) -> str:
        head = [f"import {module}" for module in sorted(self.modules)]
        head += [f"from psgd_bench.runners import {', '.join(sorted(self.ours))}"] * bool(self.ours)
        return "\n\n".join(filter(None, ["\n".join(head), "\n".join(self.lines)]))


def _beyond_defaults(cls: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Without the seed of the noise, which was each trial's own. The learning rate always stays, and comes first."""
    defaults = {name: parameter.default for name, parameter in constructor_parameters(cls).items()}
    rate = {name: value for name, value in arguments.items() if name in ("lr", "lr_params")}
    differing = {name: value for name, value in arguments.items() if name not in defaults or defaults[name] != value}
    return rate | {name: value for name, value in differing.items() if not (name == "seed" and criterion(cls))}


def _call(trial: Trial, classes: Classes, roles: dict[str, str], imports: _Imports) -> list[str]:
    cls, names = classes[trial.optimizer], {name: imports.cls(name) for name in classes}
    options = _beyond_defaults(cls, optimizer_arguments(cls, trial.options, trial.seed))
    if not (trial.groups or trial.lr_scales or takes_roles(cls)):
        arguments = ["[p for p in model.parameters() if p.requires_grad]"]
        arguments += [f"{name}={_literal(value)}" for name, value in options.items()]
        return [f"return {names[trial.optimizer]}(", *(f"{_INDENT}{argument}," for argument in arguments), ")"]
    imports.ours.add("build_optimizer")
    groups = []
    for written, group in zip(trial.groups, group_arguments(trial, classes)):
        if name := written.get("optimizer"):
            group = (
                {"params": [], "optimizer": None} | _beyond_defaults(classes[name], group) | {"optimizer": names[name]}
            )
        groups.append(f"{_INDENT}{_literal(group)},")
    arguments = ["model,", f"{names[trial.optimizer]},", f"{_literal(options)},"]
    arguments += ["groups=[", *groups, "],"] * bool(groups) + [f"roles={_literal(roles)},"] * bool(roles)
    arguments += [f"lr_scales={_literal(trial.lr_scales)},"] * bool(trial.lr_scales)
    return ["return build_optimizer(", *(_INDENT + line for line in arguments), ")"]


def _in_the_loop(trial: Trial, classes: Classes) -> list[str]:
    """What an optimizer can't hold."""
    recipe, is_best = trial.recipe, trial.select != "last"
    if trial.problem == SCRIPT:
        own = f"the script's own {trial.steps:,} steps, and its schedule as a factor on each group's lr"
        return [own, "the best score that it reported"] if is_best else [own]
    lines = [f"{trial.steps:,} steps in {trial.dtype}; schedule: {trial.schedule}; warm-up: {trial.warmup:,} steps"]
    lines += [f"the mean gradient of {recipe.get('accumulate')} batches in a step"] * ("accumulate" in recipe)
    lines += [f"the gradient's global norm clipped to {recipe.get('clip')}"] * ("clip" in recipe)
    lines += [f"the loss under autocast to {recipe.get('autocast')}"] * ("autocast" in recipe)
    if beta := recipe.get("average"):
        lines.append(f"a running average of the weights in evaluation, with a decay of {beta} and its bias corrected")
    if is_best:
        lines.append(f"the best score of an evaluation every {trial.eval_every:,} steps, and at the end")
    if any(criterion(cls) == "newton" for cls in classes.values()):
        lines.append("step(closure), where the closure returns the loss and doesn't call backward()")
    if any(hasattr(cls, "eval") for cls in classes.values()):
        lines.append("optimizer.train() before training, and optimizer.eval() before evaluating or saving")
    return lines


def _entry(study: Study, label: str, problem: str | None) -> ScoredEntry:
    label = chosen_label("contestant", label, study.contestants, StoreError)
    problems = list(study.manifest.targets)
    if problem is None and len(problems) > 1:
        raise StoreError(f"settings are tuned for each problem; choose one with --problem: {', '.join(problems)}")
    problem = chosen_label("problem", problem or problems[0], problems, StoreError)
    entry = next((entry for entry in study.entries if (entry.problem, entry.label) == (problem, label)), None)
    if (
        entry
        and entry.tune
        and not any(run.outcome.status == "ok" for run in entry.tune)
        and (entry.failed or entry.final)
    ):
        raise StoreError(f"{label} has no tuned settings on {problem}: all its tuning trials failed or diverged")
    if not (entry and entry.final):
        raise StoreError(f"{label} has no final trials on {problem}: it was skipped, or the run is unfinished")
    if entry.final[0].trial.optimizer == OWN:
        raise StoreError(f"{label} is the script's own optimizer, so the script has its settings")
    return entry


def settings_code(study: Study, label: str, problem: str | None) -> str:
    """The classes are loaded, for their signatures. A store of format 1 doesn't say where the suite is."""
    entry, manifest = _entry(study, label, problem), study.manifest
    folder = (study.store.folder.resolve() / manifest.folder).resolve() if manifest.folder else Path.cwd()
    trial, imports = entry.final[0].trial, _Imports(folder)
    try:
        for source in manifest.imports if "imports" in trial.context else []:
            plugins.load_shared(source, folder)
            imports.module(source)
        classes = load_classes(trial, folder)
    except Exception as error:
        raise StoreError(
            f"can't load the optimizer of {entry.label}, from the suite's folder {folder}: {error}"
        ) from None
    if variables := sorted(set(names_in([trial.options, trial.recipe]))):
        imports.modules.add("os")
        trial = replace(trial, options=mapped(trial.options, _looked_up), recipe=mapped(trial.recipe, _looked_up))
    body = _call(trial, classes, manifest.roles.get(entry.problem, {}), imports)
    score = f"a median {study.metric(entry.problem)} of {number(entry.median)}"
    notes = [f"{entry.label} on {entry.problem}, with {score}. Its training loop had:"]
    notes += [f"  {line}" for line in _in_the_loop(trial, classes)]
    notes += _FOR_A_SCRIPT * (trial.problem == SCRIPT)
    notes += [f"Set the environment variable {name} first." for name in variables]
    notes += [f"Warning: {caveat.text}" for caveat in warnings_by_entry(study, {})[entry.problem, entry.label]]
    # Python looks for an encoding in a comment on the first two lines, so the user's text can't stand there.
    comment = "\n".join(f"# {' '.join(line.splitlines())}" for line in notes)
    function = "\n".join(["def make_optimizer(model):", *(_INDENT + line for line in body)])
    return f"{imports.text()}\n\n\n{comment}\n{function}"
