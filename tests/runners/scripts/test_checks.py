"""What is refused of a script, each time with the line to add."""

import pytest
from harness_tools import write

from psgd_bench.suites import SuiteError

ASK, REPORT = "optimizer = trial.optimizer(model, optimizer)", "trial.report(step + 1, val_loss=model(x))"
SAVE = "torch.save(model.state_dict(), path)"
RESUME = "os.path.exists(path) and model.load_state_dict(torch.load(path))"
IN_OPTIMIZER = "model(x).backward(); other = torch.optim.AdamW(model.parameters()); other.step()"
IN_OPTIMIZER += "; optimizer.load_state_dict(other.state_dict())"

FAULTS = {
    "never asks": ({ASK: ""}, r"never asks for the optimizer.*`optimizer = trial.optimizer\(model, optimizer\)`"),
    "never steps": ({"optimizer.step()": ""}, r"never steps.*`optimizer.step\(\)`"),
    "steps another": ({ASK: "trial.optimizer(model, torch.optim.SGD(model.parameters()))"}, "never steps"),
    "never reports": ({REPORT: "pass"}, r"never reports val_loss. Add `trial.report\(step, val_loss=value\)`"),
    "reports too early": ({"step % 4 == 3 or step == given.iters - 1": "step == 5"}, "after step 6 of 12"),
    "has two scores": ({"val_loss=": "accuracy=1, val_loss="}, "which of accuracy, val_loss ranks"),
    "has no seed": ({"trial.seed(5)": "5"}, r"never asks for its seed.*`torch.manual_seed\(trial.seed\(1337\)\)`"),
    "ignores its seed": ({"trial.seed(5)": "5 + 0 * trial.seed(5)"}, "every seed gives the same run"),
    "has unseeded batches": ({"# asked": "torch.seed()"}, "starts differently"),
    "resumes": ({"# made": f"path = 'last.pt'; {RESUME}", "# ended": SAVE}, r"reads last.pt.*`trial.folder"),
    "resumes unseen": (
        {
            "# made": "import safetensors.torch as st; os.path.exists('w') and st.load_model(model, 'w')",
            "# ended": "time.sleep(0.02); st.save_model(model, 'w')",
        },
        "writes w, and if it also loads that",
    ),
    "reloads its best": (
        {"# stepped": f"path = 'best.pt'; time.sleep(0.01); {SAVE}", "# ended": RESUME},
        "reads best.pt",
    ),
    "has loaded a state": ({"# made": IN_OPTIMIZER}, "loads a saved state"),
    "loads a state": ({"# asked": IN_OPTIMIZER}, "loads a saved state"),
    "adds a group": ({"# stepped": "optimizer.add_param_group({'params': [torch.ones(1)]})"}, "adds or thaws"),
    "has a stray parameter": (
        {"# made": "optimizer.add_param_group({'params': nn.Parameter(x * 1.0)})"},
        r"shape \(64,\)",
    ),
    "trains twice": ({"# ended": "trial.optimizer(model, torch.optim.SGD(model.parameters()))"}, "again after some"),
    "has no gradient": ({"loss.backward()": ""}, "without gradients"),
    "swaps the arguments": ({ASK: "trial.optimizer(optimizer, model)"}, "takes the model first"),
    "reports text": ({"val_loss=": "name='x', val_loss="}, "single numbers, but name is 'x'"),
    "fails": ({"# stepped": "1 / 0"}, r'fails with its own optimizer.*train.py", line.*ZeroDivisionError'),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_a_script_that_cant_be_trusted_is_refused(script, name):
    edits, message = FAULTS[name]
    with pytest.raises(SuiteError, match=f"(?s)^train.py: .*{message}"):
        script(edits)


def test_a_misspelt_score_is_named(script):
    with pytest.raises(
        SuiteError, match=r"it reports val_loss, but never the suite's `score`, val_los\..*Did you mean 'val_loss'"
    ):
        script(more="score: val_los")


@pytest.mark.parametrize(("folder", "more"), [("trial.folder('out')", ""), ("given.out", "args: ['--out={folder}']")])
def test_a_script_may_resume_in_its_own_folder_which_starts_empty(script, tmp_path, folder, more):
    suite = script({"# made": f"path = {folder} + '/last.pt'; {RESUME}", "# ended": SAVE}, more=more)
    assert suite.run("own").outcome.score == suite.run("own").outcome.score is not None
    assert [path.parts[-3:-1] for path in tmp_path.rglob("last.pt")] in ([("files", "out")], [("own", "files")])
    assert not suite.facts.warnings


def test_the_folder_that_a_trials_stands_for_is_no_input(script, tmp_path):
    write(tmp_path / "kept/last.pt", "from a run of the script alone")
    suite = script({"# made": "trial.folder(given.out), trial.folder('not/there')"}, more="args: [--out, kept]")
    assert not suite.facts.inputs["data"] and not suite.facts.inputs["files that it names"]


def test_a_checkpoint_that_only_some_trials_write_is_caught_when_it_is_read(script):
    suite = script({"# made": f"path = 'best.pt'; {RESUME}", "# ended": f"trial.seed() > 200_000 and {SAVE}"})
    assert suite.run("own", seed=2).outcome.status == "ok"
    with pytest.raises(SuiteError, match=r"reads best\.pt, which changed during the run"):
        suite.run("own")


def test_so_is_one_that_c_code_writes_and_may_read(script):
    save = "import safetensors.torch as st; os.makedirs('we' + 'ights'); time.sleep(0.02)"
    save += "; st.save_model(model, 'weig' + 'hts/a.safetensors')"
    suite = script({"# ended": f"if trial.seed() > 200_000: {save}"})
    with pytest.raises(SuiteError, match=r"writes weights/a\.safetensors, and if it also loads"):
        suite.run("own", seed=2)


def test_a_cache_is_no_checkpoint(script, tmp_path):
    cache = "os.path.exists('x.pt') or torch.save(x, 'x.pt'); x = torch.load('x.pt')"
    assert script({"# made": cache}).run("own", seed=1).outcome.status == "ok"


def test_the_limits_of_an_answer_are_warned_of(script):
    edits = {
        "model = Model()": "torch.manual_seed(0); model = Model(); torch.manual_seed(trial.seed())",
        "AdamW(model.parameters()": "AdamW(model.last.parameters()",
        "# stepped": "optimizer.param_groups[0]['betas'] = (0.9 - step / 100, 0.99)",
        "# ended": "time.sleep(0.02); torch.save(model.state_dict(), 'last.pt')",
    }
    warnings = " | ".join(script(edits).facts.warnings)
    assert all(
        part in warnings
        for part in ("trains table.weight", "the same weights", "writes last.pt", "also schedules betas")
    )


@pytest.mark.parametrize(
    ("problem", "optimizers", "top", "message"),
    [
        ("script: missing.py", "own", "", r"s.yaml:1: script: there is no file"),
        ("name: train.py", "own", "", r"for a script, write \{script: train.py\}"),
        ("script: train.py, steps: 5", "own", "", "steps: a script keeps its own loop"),
        ("script: train.py", "own", "schedule: cosine", "s.yaml:3: schedule: a script keeps"),
        ("script: train.py", "adamw", "recipe: {clip: 1}", "leave out the clip of adamw"),
        ("script: train.py", "{name: adamw, tune: {warmup: [1, 2]}}", "", "leave out the warmup"),
        ("script: train.py", "{name: own, lr: 0.1}", "", "unknown option 'lr'"),
        ("script: train.py", "own", "reference: own\nspeedup: [2]", "Name the argument that sets its length"),
        ("script: train.py, args: [--n, x], length: --n", "own", "", "must give --n a number"),
        ("script: train.py, args: [--out, {folder}]", "own", "", "Put quotes around"),
        ('script: train.py, args: "it\'s"', "own", "", "no closing quotation"),
        ("script: train.py, args: ['${NOT_SET_AT_ALL}']", "own", "", "args: the environment variable"),
        ("script: train.py, launcher: mpirun -n 2", "own", "", "only torchrun"),
        ("script: train.py, launcher: torchrun --nnodes 2", "own", "", "one machine"),
        ("script: train.py, launcher: torchrun --nproc-per-node gpu", "own", "", "nproc-per-node N"),
        ("script: train.py, roles: {a: tail}", "own", "", "unknown role 'tail'"),
    ],
)
def test_a_bad_suite_is_refused_before_the_script_runs(checked, tmp_path, problem, optimizers, top, message):
    write(tmp_path / "train.py", "open('ran', 'w')")
    with pytest.raises(SuiteError, match=message):
        checked(problem, optimizers, top=top)
    assert not (tmp_path / "ran").exists()
