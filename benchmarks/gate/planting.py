"""Putting a fault into this process. A suite that imports this file gets the one that PLANTED_FAULT describes."""

import json
import os
import time
from typing import Any

from benchmarks.gate.mutants import Mutant
from psgd_bench.runners.training.adapter import Adapter
from psgd_bench.runners.training.execution import _Execution
from psgd_bench.runners.training.solo import Solo
from psgd_bench.runners.training.stack import Stack


def plant(mutant: Mutant) -> None:
    function, faulty, train = mutant.target(), mutant.code(), _Execution._train
    sound, is_armed = function.__code__, True

    def switching(step: Any) -> Any:
        def switched(self: Any, index: int) -> Any:
            is_due = {"after the first steps": index >= 10, "on every eighth step": index % 8 == 5}
            function.__code__ = faulty if is_armed and is_due.get(mutant.when, True) else sound
            return step(self, index)

        return switched

    def on_some_seeds(self: _Execution, checkpoint: Any) -> list[Any]:
        """A stack can't branch by seed, so it runs with the fault and without."""
        nonlocal is_armed
        hit, results = [trial.seed % 4 == 1 for trial in self._job.trials], {}
        for is_armed in set(hit):
            function.__code__ = faulty if is_armed else sound
            results[is_armed] = train(self, checkpoint)
        function.__code__ = sound
        return [results[is_hit][index] for index, is_hit in enumerate(hit)]

    if mutant.when == "always":
        function.__code__ = faulty
    elif mutant.when == "on a quarter of the seeds":
        _Execution._train = on_some_seeds  # type: ignore[method-assign]
    else:
        Solo.step, Stack.step = switching(Solo.step), switching(Stack.step)  # type: ignore[method-assign]


def slow_down(optimizer: str, every: int) -> None:
    """Double the processor time of that class's steps, and spend the extra on one step in `every`."""
    step = Adapter.step

    def slowed(self: Any, losses: Any) -> Any:
        start = time.thread_time()
        returned = step(self, losses)
        if type(self.optimizer).__name__ == optimizer:
            owed = vars(self).setdefault("owed", [])
            owed.append(time.thread_time() - start)
            if len(owed) == every:
                until = time.thread_time() + sum(vars(self).pop("owed"))
                while time.thread_time() < until:
                    pass
        return returned

    Adapter.step = slowed  # type: ignore[method-assign]


if fault := json.loads(os.environ.get("PLANTED_FAULT", "{}")):
    if "every" in fault:
        slow_down(**fault)
    else:
        plant(Mutant(**fault))
