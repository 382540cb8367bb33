"""A whole method in one suite, as a user runs it, on a problem whose true answer is known."""

import json
import signal

import pytest
from harness_tools import COMMAND, cli, eventually, header, running, table, write

FILES = header("""
    import math
    class Road(Problem):
        def model(self):
            model = torch.nn.Linear(1, 1, bias=False)
            model.register_buffer("luck", 1 + torch.randn(()) / 50)
            torch.nn.init.zeros_(model.weight)
            return model
        def loss(self, model, batch):
            return -model.weight.sum()
        def evaluate(self, model):
            return {"loss": model.luck / (1 + model.weight.sum()).sqrt()}
    class Walk(torch.optim.Optimizer):
        def __init__(self, params, lr=0.01, pace: float = 1.0, looks: int = 1):
            super().__init__(params, {"lr": lr, "pace": pace, "looks": looks})
        def step(self, closure):
            (group,) = self.param_groups
            for _ in range(group["looks"]):
                closure()
            group["params"][0].data += group["pace"] / (1 + math.log10(group["lr"] / 0.02) ** 2 / 10)
""")
SUITE = """
    reference: slow
    seeds: {min: 3, max: 8}
    tuning: {budget: 12}
    speedup: [0.5, 1, 2, 4]
    problems: [{name: "p.py:Road", train_for: {evaluations: 40}}]
    optimizers:
      - {name: "p.py:Walk", label: slow}
      - {name: "p.py:Walk", label: fast, pace: 3, looks: 2, tune: {warmup: [0, 1]}}
"""


@pytest.mark.slow
def test_it_finds_the_truth_and_the_same_after_a_kill_with_other_workers(tmp_path):
    write(tmp_path / "p.py", FILES), write(tmp_path / "s.yaml", SUITE)
    printed = cli("run", "s.yaml", "--workers", 1, "--out", "whole", cwd=tmp_path).stdout
    fast, slow = table(tmp_path / "whole", "summary")
    assert [(row["steps"], row["evaluations"], row["tuning_trials"]) for row in (fast, slow)] == [
        (20, 40, 12),
        (40, 40, 12),
    ]
    assert (fast["verdict"], fast["speedup"]) == ("better", pytest.approx(3, rel=0.02))
    said = " ".join(printed.split())
    assert "fast ranks first" in said and "It is better than slow" in said and "speed-up over slow is 3.0× (" in said
    figures = {path.stem.rpartition("-")[2] for path in (tmp_path / "whole/figures").glob("*.png")}
    assert {"tuning", "settings", "scaling"} <= figures

    with running(COMMAND, "run", "s.yaml", "--workers", 2, "--no-report", cwd=tmp_path) as process:
        eventually(lambda: "round 2" in (tmp_path / "log").read_text())
        process.send_signal(signal.SIGKILL)
    cli("run", "s.yaml", "--workers", 2, "--no-report", cwd=tmp_path)
    whole, resumed = (
        [(row["trial"], row["score"]) for row in table(tmp_path / x, "trials")] for x in ("whole", "runs/s")
    )
    assert whole == resumed
    assert "in all: 0 to run" in cli("run", "s.yaml", "--dry-run", cwd=tmp_path).stdout
    assert "after 20 steps, as stored" in cli("trial", "s.yaml", "fast", "--seed", 1, cwd=tmp_path).stdout

    cli("baseline", "s.yaml", "--to", "b.json", "--workers", 1, cwd=tmp_path)
    frozen = json.loads((tmp_path / "b.json").read_text())["entries"][1]
    assert (frozen["suite"]["steps"], len(frozen["seeds"]), "warmup" in frozen["options"]) == (20, 8, True)
    write(tmp_path / "p.py", FILES.replace('group["looks"])', 'group["looks"] + 1)'))
    assert "evaluations worse" in cli("check", "s.yaml", "--baseline", "b.json", cwd=tmp_path, code=1).stdout
