"""A trial of a script gives what the script gives with that optimizer written into it."""

import contextlib
import io
import math
import subprocess
import sys

import pytest
from harness_tools import write
from script_tools import OWN, SCHEDULE, edited

from psgd_bench.runners.planning.preflight import find_skips, try_step
from psgd_bench.runners.provenance import stamps
from psgd_bench.runners.training import jobs
from psgd_bench.suites import SuiteError

ADAMW = "{name: adamw, lr: 0.01}"


def alone(edits):
    """Its last line of output."""
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py"])
        exec(edited(edits), {})
    return float(output.getvalue().split()[-1])


def test_alone_the_calls_change_nothing_and_import_no_torch():
    code = (
        "import sys; from psgd_bench.runners import this_trial; trial, thing = this_trial(), object();"
        "assert (trial.seed(7), trial.optimizer(None, thing), trial.folder('out')) == (7, thing, 'out');"
        "trial.report(1, loss=thing); trial.attach(thing); assert not {'torch', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


def test_own_is_the_script_itself_and_a_contestant_follows_its_schedule(script):
    suite = script(optimizers=f"own, {ADAMW}, {{name: muon, lr: 0.01, lr_scale@head: 3}}")
    events = []
    own = suite.run("own", emit=events.append)
    assert own.outcome.score == alone({}) != suite.run("own", seed=1).outcome.score
    assert [point["step"] for point in own.curve] == [4, 8, 12] and own.outcome.gradients == 12
    assert [event.point for event in events if isinstance(event, jobs.Evaluated)] == own.curve[:-1]
    assert own.outcome.state_bytes == 2 * 4 * (49 + 28 + 30)
    assert 0 < abs(suite.run("own", twin=1).outcome.score - own.outcome.score) < 1e-4
    slower = {SCHEDULE: SCHEDULE.replace("0.03", "0.01")}
    assert suite.run("adamw").outcome.score == pytest.approx(alone(slower), rel=1e-6)
    # The head is declared first, so only running the model tells.
    assert suite.entries["muon"].routing["the head"] == ["last.weight"]
    muon = "build_optimizer(model, Muon, {'lr': 0.01, 'betas': (0.9, 0.95)}, roles=roles, lr_scales={'head': 3})"
    roles = "from psgd_bench.runners import Muon, build_optimizer\n"
    roles += "roles = {'last.weight': 'head', 'middle.weight': 'hidden'}"
    written = alone(slower | {OWN: muon, "model = Model()": f"model = Model()\n{roles}"})
    assert suite.run("muon").outcome.score == pytest.approx(written, rel=1e-6)


@pytest.mark.parametrize("place", ["# made", "# asked"])
@pytest.mark.parametrize(
    "scheduler", ["CosineAnnealingLR(optimizer, 12)", "OneCycleLR(optimizer, 0.03, 12, cycle_momentum=False)"]
)
def test_a_scheduler_acts_as_a_factor_whenever_it_is_made(script, tmp_path, place, scheduler):
    made = f"import warnings; warnings.simplefilter('error'); s = torch.optim.lr_scheduler.{scheduler}"
    suite = script({SCHEDULE: "pass", place: made, "# stepped": "s.step()"}, "own, {name: adamw, lr: 0.03}")
    assert suite.run("adamw").outcome.score == pytest.approx(suite.run("own").outcome.score, rel=1e-6)


def test_groups_keep_their_own_schedules_and_rates_stay_visible(script):
    groups = (
        "[{'params': model.last.parameters()}, {'params': [*model.table.parameters(), *model.middle.parameters()]}]"
    )
    edits = {
        OWN: OWN.replace("model.parameters()", groups),
        SCHEDULE: "optimizer.param_groups[1]['lr'] = 0.03 * (step > 5)",
        "# stepped": "assert [group['lr'] for group in optimizer.param_groups] == [0.03, 0.03 * (step > 5)]",
    }
    suite = script(edits, "own, {name: adamw, lr: 0.03}")
    assert suite.run("adamw").outcome.score == pytest.approx(suite.run("own").outcome.score, rel=1e-6)


def test_the_scripts_hooks_run_once_for_each_step(script):
    hook = "calls = []; optimizer.register_step_post_hook(lambda *_: calls.append(1))"
    suite = script({"# asked": hook, "val_loss=model(x)": "val_loss=len(calls)"}, f"own, {ADAMW}")
    assert suite.run("own").outcome.score == suite.run("adamw").outcome.score == 12


def test_two_optimizers_and_a_closure_and_a_scaler(script):
    second = "other = trial.optimizer(model, torch.optim.AdamW(model.last.parameters(), lr=0.03, weight_decay=0))"
    edits = {
        OWN: OWN.replace("model.parameters()", "[*model.parameters()][2:], fused=True"),
        "# asked": f"{second}; scaler = torch.amp.GradScaler('cpu')",
        "loss.backward()": "other.zero_grad(); scaler.scale(loss).backward()",
        "optimizer.step()": "scaler.step(optimizer); scaler.unscale_(other); assert other.step(lambda: 3) == 3",
        "# stepped": "scaler.update()",
    }
    suite = script(edits, "own, {name: adamw, lr: 0.03}")
    own, adamw = suite.run("own").outcome, suite.run("adamw").outcome
    assert adamw.score == pytest.approx(own.score, rel=1e-5) and adamw.steps == own.steps == 12


NOISY = """
    import random, numpy, torch
    class Noisy(torch.optim.AdamW):
        def __init__(self, params, lr=0.1):
            super().__init__(params, lr, weight_decay=0 * torch.rand(()).item())
        def step(self):
            torch.rand(5), random.random(), numpy.random.rand()
            super().step()
    class Deaf(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr})
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data -= self.defaults["lr"] * p.grad
"""


def test_a_users_optimizer_leaves_the_batches_alone_and_must_follow_the_schedule(script, tmp_path):
    write(tmp_path / "mine.py", NOISY)
    others = "{name: lbfgs, lr: 1}, {name: kron_newton, lr: 1}, {name: schedule_free_adamw, lr: 1}"
    suite = script(optimizers=f"own, {{name: mine.py:Noisy, lr: 0.03}}, {{name: mine.py:Deaf, lr: 1}}, {others}")
    result = suite.run("Noisy")
    assert result.outcome.score == pytest.approx(suite.run("own").outcome.score, rel=1e-6)
    assert "code:mine.py" in result.inputs["optimizer source"] and "code:mine.py" not in result.inputs["problem source"]
    skips = find_skips(list(suite.entries.values()), tmp_path, [])
    assert skips[:3] == [None] * 3 and all("a script's loop" in reason for reason in skips[3:])
    with pytest.raises(SuiteError, match="ignores the script's schedule"):
        try_step(suite.entries["Deaf"], tmp_path, [])


def test_seconds_leave_out_start_up_compiling_and_evaluation(script):
    """By the script's clock, which it sets itself."""
    edits = {
        "# made": "now = [0]; time.perf_counter = lambda: now[0]",
        "# asked": "now[0] += 1000",
        "loss.backward()": "loss.backward(); now[0] += 1",
        "# stepped": "now[0] += 100 * (step % 4 == 3)",
        "optimizer.zero_grad()": "optimizer.zero_grad(); step == 6 and torch.compile(lambda: x + 1, backend=slow)()",
        "model = Model()": "model = Model()\ndef slow(graph, _): now[0] += 500; return graph",
    }
    assert [point["seconds"] for point in script(edits).run("own").curve] == [4, 8, 12]


def test_a_trial_that_diverges_keeps_its_curve(script):
    poison = "if step == 5 and trial.seed() > 200_000: model.last.bias.data[0] = float('nan')"
    result = script({"# stepped": poison}).run("own", seed=2)
    assert result.outcome.status == "diverged" and [math.isfinite(p["val_loss"] or math.nan) for p in result.curve][
        :2
    ] == [True, False]
    blind = script({"# stepped": poison, "val_loss=model(x)": "accuracy=0.1"})
    unseen = blind.run("own", seed=2).outcome
    assert unseen.status == "diverged"
    assert (result.outcome.divergence, unseen.divergence) == ("score_not_finite", "parameters_not_finite")


def test_a_speed_up_stretches_the_script_and_its_schedule(script):
    length = "args: [--iters=12], length: --iters"
    suite = script(more=length)
    assert suite.run("own", steps=24).outcome.score == alone({"default=12": "default=24"})
    fixed = script({SCHEDULE: SCHEDULE.replace("1 - step / given.iters", "max(0, 1 - step / 12)")}, more=length)
    assert all("schedule doesn't stretch" in fixed.run("own", steps=steps).outcome.error for steps in (6, 24))
    deaf = script({"# made": "given.iters = 12"}, more=length)
    assert "set for 24 steps, it took 12" in deaf.run("own", steps=24).outcome.error


def test_its_code_and_data_are_inputs_and_an_edit_fails_the_next_trial(script, tmp_path):
    files = {"helper.py": "SCALE = 1", "config.py": "rate = 1", "data/a.txt": "a", "unseen.bin": "b", "other.txt": "c"}
    files |= {"c.json": '{"root": "far"}', "far/v1/weights": "w"}
    for name, text in files.items():
        write(tmp_path / name, text)
    uses = "import helper; exec(open('config' + '.py').read()); [open('data/' + x) for x in os.listdir('data')]"
    suite = script({"# made": uses, "# asked": "'unseen.bin'.upper(); open('c.json')"})
    inputs = suite.run("own").inputs
    assert stamps.changes([inputs], tmp_path, tmp_path) == [{}]
    for name in [*files.keys() - {"c.json"}, "data/b.txt"]:
        write(tmp_path / name, "x = 2")
    (changes,) = stamps.changes([inputs], tmp_path, tmp_path)
    assert {cause: sorted(names) for cause, names in changes.items()} == {
        "problem source": ["code:config.py", "code:helper.py"],
        "data": ["file:data/a.txt", "listing:data"],
        "files that it names": ["file:unseen.bin", "tree:data", "tree:far"],
    }
    assert "config.py and helper.py differs" in suite.run("own").outcome.error
