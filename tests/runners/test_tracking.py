import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness_tools import COMMAND, cli, eventually, running, table, write
from servers import KEY, Wandb, serving

from psgd_bench.runners.tracking import wandb_settings
from psgd_bench.suites import load_suite

SUITE = """
    name: tracked
    steps: 20
    seeds: 2
    problems: [{name: rosenbrock, eval_every: 5}]
    optimizers: [{name: kron_whiten, sweep: {dQ: [QEQ]}, tune: {lr: [0.01, 0.1]}}]
    tuning: {seeds: 1, extend: false}
    wandb: {project: psgd, timeout: TIMEOUT}
"""
RUN = ("run", "suite.yaml", "--out", "out", "--workers", "1")


@pytest.fixture
def server(tmp_path, monkeypatch):
    wandb = Wandb()
    with serving(wandb) as wandb.url:
        for name, value in wandb.environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("NETRC", str(tmp_path / "absent"))
        for name in ("CACHE", "CONFIG", "DATA"):
            monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
        write(tmp_path / "suite.yaml", SUITE.replace("TIMEOUT", "60"))
        yield wandb
        wandb.released.set()


def stored_curves(folder):
    finals = {row["trial"]: [] for row in table(folder, "trials") if row["phase"] == "final"}
    for row in table(folder, "curves"):
        if row["trial"] in finals and row["metric"] == "objective":
            finals[row["trial"]].append((row["step"], row["value"]))
    return sorted(finals.values())


def logged_curves(histories):
    curves = ([(row["_step"], row["objective"]) for row in rows if "objective" in row] for rows in histories)
    return sorted(filter(None, curves))


def test_an_offline_run_holds_the_stored_curve(server, tmp_path):
    for _ in range(2):  # A rerun logs nothing more.
        cli(*RUN, "--no-report", "--wandb", "offline", cwd=tmp_path)
    files = list(tmp_path.glob("out/wandb/offline-run-*/*.wandb"))
    assert len(files) == 3 and not server.runs
    histories, groups = [], []
    for file in files:
        command = [Path(sys.executable).with_name("wandb"), "leet", "inspect", "--json", file]
        records = list(map(json.loads, subprocess.check_output(command, text=True, timeout=120).splitlines()))
        histories.append([record["history"]["item"] for record in records if "history" in record])
        groups += [record["run"]["run_group"] for record in records if "run" in record][:1]
    assert logged_curves(histories) == stored_curves(tmp_path / "out")
    assert sorted(groups) == ["kron_whiten[dQ=QEQ]"] * 2 + ["summary"]


@pytest.mark.slow
def test_online_runs_summary_and_checks(server, tmp_path):
    output = cli(*RUN, cwd=tmp_path)
    assert logged_curves(server.history.values()) == stored_curves(tmp_path / "out")
    trials = [run for run in server.runs.values() if run["groupName"] == "kron_whiten[dQ=QEQ]"]
    assert len(trials) == 2 and all("QEQ" in run["tags"] and run["jobType"] == "rosenbrock" for run in trials)
    assert json.loads(trials[0]["config"])["dQ"] == {"value": "QEQ"}
    (summary,) = [name for name, run in server.runs.items() if run["groupName"] == "summary"]
    assert {"summary", "tuning", "report", "figures/rosenbrock-curves"} <= set(server.summaries[summary])
    assert len(json.loads(server.files[summary][server.summaries[summary]["tuning"]["path"]])["data"]) == 2
    assert "everything already" in cli("sync", "out", cwd=tmp_path).stderr
    cli(*RUN, "--rerun", "--no-report", cwd=tmp_path)
    assert len(server.finished) == 3

    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "start"], cwd=tmp_path, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=tmp_path, text=True).strip()
    write(tmp_path / "suite.yaml", SUITE.replace("TIMEOUT", "60") + "    timed: false\n")
    cli("baseline", "suite.yaml", "--to", "base.json", "--workers", "1", cwd=tmp_path)
    cli("check", "suite.yaml", "--baseline", "base.json", "--workers", "1", cwd=tmp_path)
    assert commit in server.runs[server.finished[-1]]["tags"]
    assert KEY not in output.stdout + output.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.slow
def test_curves_appear_during_a_trial_and_are_not_doubled_after_a_kill(server, tmp_path):
    write(tmp_path / "slow.py", """
        import os, time, psgd
        class Slow(psgd.AccSGD):
            def step(self):
                while self._progress["steps"] == 12 and not os.path.exists("go"):
                    time.sleep(0.05)
                super().step()
    """)  # fmt: skip
    write(
        tmp_path / "suite.yaml",
        "{steps: 20, seeds: 1, problems: [rosenbrock], optimizers: [{name: 'slow.py:Slow', lr: 1e-5}], wandb: {}}",
    )
    with running(COMMAND, *RUN, "--no-report", cwd=tmp_path):
        eventually(lambda: logged_curves(list(server.history.values())))
        assert not server.finished
    (tmp_path / "go").touch()
    cli(*RUN, "--no-report", cwd=tmp_path)
    assert logged_curves(server.history.values()) == stored_curves(tmp_path / "out")


@pytest.mark.parametrize(
    "fault", ["no key", "no network", "401", "429", "stream 429", "stream 403", "files 403", "drop", "hang"]
)
@pytest.mark.slow
def test_a_fault_costs_one_warning_and_sync_makes_up_for_it(server, tmp_path, fault):
    write(tmp_path / "suite.yaml", SUITE.replace("TIMEOUT", "5"))
    environment = dict(os.environ)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Bound but not listening, so connections are refused.
        if fault == "no key":
            del environment["WANDB_API_KEY"]
        elif fault == "no network":
            environment["WANDB_BASE_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        server.fault = fault
        output = cli(*RUN, "--no-report", "--wandb", "online", cwd=tmp_path, env=environment)
    assert output.stderr.count("warning") == 1 and "3 W&B runs are pending" in output.stderr
    assert KEY not in output.stderr
    server.fault = None
    cli("sync", "out", "--timeout", "60", cwd=tmp_path)
    assert len(server.runs) == 3
    assert logged_curves(server.history.values()) == stored_curves(tmp_path / "out")
    assert has_its_tables(server)


def has_its_tables(server):
    (name,) = [name for name, run in server.runs.items() if run["groupName"] == "summary"]
    return all(server.summaries[name][key]["path"] in server.files[name] for key in ("summary", "tuning"))


def wandb_command(*arguments, cwd):
    subprocess.run([Path(sys.executable).with_name("wandb"), *arguments], cwd=cwd, check=True, timeout=120)


@pytest.mark.slow
def test_connections_that_drop_once_lose_nothing(server, tmp_path):
    server.fault = "flaky"
    assert "warning: 3" not in cli(*RUN, "--no-report", cwd=tmp_path).stderr
    assert logged_curves(server.history.values()) == stored_curves(tmp_path / "out") and has_its_tables(server)


@pytest.mark.slow
@pytest.mark.parametrize("status", [409, 410])  # The client retries the first until its timeout.
def test_a_deleted_run_gets_a_new_id_and_a_refused_one_stops_no_other(server, tmp_path, status):
    cli(*RUN, "--no-report", "--wandb", "offline", cwd=tmp_path)
    ids = [path.name.rpartition("-")[2] for path in tmp_path.glob("out/wandb/offline-run-*")]
    gone = (status, "run was previously created and deleted; try a new run id")
    server.refusals = {ids[0]: gone, f"{ids[0]}-1": gone, ids[1]: (403, "permission denied")}
    said = cli("sync", "out", "--timeout", "8", cwd=tmp_path, code=4).stderr
    assert "1 W&B runs are pending" in said and "permission denied" in said
    assert set(server.finished) == {f"{ids[0]}-2", ids[2]}
    del server.refusals[ids[1]]
    cli("sync", "out", cwd=tmp_path)
    assert logged_curves(server.history.values()) == stored_curves(tmp_path / "out")


@pytest.mark.slow
def test_an_offline_folder_syncs_from_wherever_it_is_copied(server, tmp_path):
    cli(*RUN, "--wandb", "offline", cwd=tmp_path)
    shutil.rmtree(tmp_path / "home")
    copy = shutil.copytree(tmp_path / "out", tmp_path / "elsewhere/copy")
    shutil.rmtree(tmp_path / "out")
    wandb_command("sync", *copy.glob("wandb/offline-run-*"), cwd=copy)
    assert logged_curves(server.history.values()) == stored_curves(copy) and has_its_tables(server)


@pytest.mark.slow
def test_it_follows_wandbs_own_commands(server, tmp_path, monkeypatch):
    for name in ("WANDB_BASE_URL", "WANDB_API_KEY"):
        monkeypatch.delenv(name)
    wandb_command("login", "--host", server.url, KEY, cwd=tmp_path)
    wandb_command("offline", cwd=tmp_path)
    cli(*RUN, "--no-report", cwd=tmp_path)
    assert not server.runs and len(list(tmp_path.glob("out/wandb/offline-run-*"))) == 3
    cli("sync", "out", cwd=tmp_path)
    assert len(server.finished) == 3


@pytest.mark.parametrize(
    ("file", "machine", "obstacle"),
    [(".netrc", "api.wandb.ai", None), ("_netrc", "api.wandb.ai", None), (".netrc", "other.invalid", "no API key")],
)
def test_a_login_is_found_wherever_wandb_finds_it(server, tmp_path, monkeypatch, file, machine, obstacle):
    """Only the settings are read, so nothing is sent to the default host."""
    for name in ("WANDB_BASE_URL", "WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    write(tmp_path / file, f"machine {machine}\n  login user\n  password {KEY}\n").chmod(0o600)
    found = wandb_settings(load_suite(tmp_path / "suite.yaml"), "offline")["obstacle"]
    assert (found and found[:10]) == obstacle


@pytest.mark.parametrize(
    ("block", "flag", "variables", "mode"),
    [
        ("", None, {}, "disabled"),
        ("wandb: {project: p}", None, {}, "offline"),
        ("wandb: {project: p}", None, {"WANDB_API_KEY": KEY}, "online"),
        ("wandb: {mode: off}", None, {"WANDB_API_KEY": KEY}, "disabled"),
        ("wandb: {mode: online}", None, {"WANDB_MODE": "offline"}, "offline"),
        ("", "disabled", {"WANDB_MODE": "offline"}, "disabled"),
    ],
)
def test_mode_precedence(server, tmp_path, monkeypatch, block, flag, variables, mode):
    monkeypatch.delenv("WANDB_API_KEY")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    suite = load_suite(write(tmp_path / "s.yaml", f"problems: [rosenbrock]\noptimizers: [sgd]\n{block}"))
    assert wandb_settings(suite, flag)["mode"] == mode
