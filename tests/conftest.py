import os

import pytest
import torch
from harness_tools import PROBLEMS, write
from hypothesis import settings

from psgd_bench.runners.planning.planner import make_plan
from psgd_bench.runners.training.execution import execute
from psgd_bench.runners.training.jobs import Job
from psgd_bench.suites import load_suite

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """Plans one entry in this process. It tunes only its learning rate, unless it `has_defaults` or `top` says so."""
    monkeypatch.chdir(tmp_path)

    def entry(problem, optimizer, more="", top="steps: 8", has_defaults=False):
        options = ", ".join(filter(None, [PROBLEMS.get(problem), more]))
        text = f"{top}\nproblems: [{{name: '{problem}', {options}}}]\noptimizers: [{{name: {optimizer}}}]"
        text += "" if has_defaults or "tuning:" in top else "\ntuning: {seeds: 2}"
        return make_plan(load_suite(write(tmp_path / "s.yaml", text)), "cpu", False).entries[0]

    return entry


@pytest.fixture
def run(tmp_path):
    return lambda *trials, emit=lambda *_: None, **job: execute(Job(list(trials), tmp_path, tmp_path, **job), emit)
