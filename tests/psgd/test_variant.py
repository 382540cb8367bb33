"""A variant of the step, made in a copy of the package, is compiled, captured, stacked, sharded and saved."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from variants import LOOPBACK, bowl, feed, flat, parameters, step

import psgd
from psgd import _algorithm
from psgd._execution import compiled
from psgd._step import criteria

MANUAL = Path(__file__).parents[2] / "docs/psgd.md"
TRIAL = """
import torch, psgd
from psgd._execution import compiled
from psgd._harness import for_trials
compiled.compiled = lambda graph, _: graph  # A real compiler takes ten seconds for each kernel.

def trained(beta, lead=(), resumes=False, **modes):
    p = torch.ones(*lead, 6, 5, dtype=torch.float64, requires_grad=True)
    groups, options = [{"params": [p], "row_beta": 0.9}], {"lr": 0.01, "damping": 0.0, **modes}
    optimizer = for_trials(2, psgd.Kron, groups, options) if lead else psgd.Kron(groups, **options)
    for step in range(6):
        p.grad = p.detach() + torch.randn(6, 5, generator=torch.Generator().manual_seed(step))
        optimizer.step()
        if step == 2:
            optimizer.param_groups[0]["row_beta"] = beta
        if resumes:
            saved, optimizer = optimizer.state_dict(), psgd.Kron([p], **options)
            optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["state"][0]["row_energy"].shape == (*lead, 6)
    return p.detach()

plain = trained(0.5)
"""
ALONE = """
assert (plain - trained(0.9)).abs().max() > 1e-4
for options in ({"compile": True}, {"capturable": True}, {"resumes": True}, {"lead": (2,)}):
    found = trained(0.5, **options)
    torch.testing.assert_close(found, plain.expand_as(found))
"""
ON_A_RANK = """
import sys, torch.distributed as dist
dist.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=2, rank=int(sys.argv[2]))
for resumes in (False, True):
    torch.testing.assert_close(trained(0.5, resumes=resumes, shard=True), plain)
dist.barrier()
dist.destroy_process_group()
from psgd_bench.common.gloo import let_gloo_finish
let_gloo_finish()
"""


@pytest.fixture
def edited(tmp_path):
    file = shutil.copytree(Path(psgd.__file__).parent, tmp_path / "psgd") / "_algorithm.py"
    source = file.read_text("utf-8")
    (diff,) = re.findall(r"(?s)```diff\n(.*?)```", MANUAL.read_text("utf-8"))
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
        assert source.count(old) == 1
        source = source.replace(old, new)
    file.write_text(source, "utf-8")
    return tmp_path


def test_the_manuals_variant_needs_no_other_file(edited):
    subprocess.run([sys.executable, "-c", TRIAL + ALONE], cwd=edited, check=True)


@pytest.mark.slow
def test_the_manuals_variant_is_shared_out_between_ranks(edited):
    command = [sys.executable, "-c", TRIAL + ON_A_RANK, edited / "meet"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    ranks = [subprocess.Popen([*command, rank], cwd=edited, env=environment) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("cls", [psgd.Kron, psgd.LRAWhiten])
def test_a_variant_can_read_the_weights(cls, monkeypatch):
    def trained():
        params = parameters([(4, 3), (4, 1, 3), (4, 3), (5,)], torch.float64)
        optimizer = cls(params, lr=0.01, weight_decay=0.5, seed=0)
        for _ in range(3):
            step(optimizer, lambda: bowl(params))
        return flat(params)

    def decay_within_the_update(weights, update, lr, options):
        weights.add_(update + options["weight_decay"] * weights.stacked(), -lr)

    usual = trained()
    monkeypatch.setattr(criteria, "descend_", decay_within_the_update)
    torch.testing.assert_close(trained(), usual)


@pytest.mark.parametrize(
    "modes", [{}, pytest.param({"compile": True}, marks=pytest.mark.slow), {"capturable": True}], ids=str
)
def test_assigning_to_the_state_leaves_the_tensor_that_was_read(modes, monkeypatch):
    def two_steps_late(stacks, *_):
        state = stacks[0].state
        oldest = state["second"]
        state["first"], state["second"] = stacks[0].gradient, state["first"]
        return [oldest], []

    monkeypatch.setattr(_algorithm, "updates", two_steps_late)
    monkeypatch.setattr(compiled, "_kernels", {})
    for name in ("first", "second"):
        monkeypatch.setitem(_algorithm.STATE, name, _algorithm.Entry())
    p = torch.zeros(3, requires_grad=True)
    optimizer = psgd.Kron([p], lr=1.0, **modes)
    for gradient in (1.0, 10.0, 100.0, 1000.0):
        feed(optimizer, [p], [torch.full((3,), gradient)])
        optimizer.load_state_dict(optimizer.state_dict())
    assert p.tolist() == [-11.0] * 3


@pytest.mark.slow
def test_a_real_compiler_reads_state_before_it_overwrites_it():
    def shuffle(gradient, newer, older, left, right, mirrored, source, history, reported):
        older.copy_(newer)
        newer.copy_(gradient)
        held = left.clone()
        left.copy_(right)
        right.copy_(held)
        mirrored.copy_(source.mT)
        source.lerp_(gradient, 0.3)
        history[:, 1:] = history[:, :-1].clone()
        result = reported.mT * 1
        reported.copy_(gradient)
        return [result]

    plain = list(torch.randn(9, 2, 24, 24, generator=torch.Generator().manual_seed(0)))
    fast = [x.clone() for x in plain]
    kernel = compiled._build(shuffle, fast)
    torch.testing.assert_close([*kernel(*fast), *fast], [*shuffle(*plain), *plain])
