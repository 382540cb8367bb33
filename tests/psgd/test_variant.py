"""The manual's variant of the step, made in a copy of the package, is compiled, captured, stacked and saved."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import psgd

MANUAL = Path(__file__).parents[2] / "docs/extending.md"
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
    assert optimizer.state[p]["row_energy"].shape == (*lead, 6)
    return p.detach()

plain = trained(0.5)
assert (plain - trained(0.9)).abs().max() > 1e-4
for options in ({"compile": True}, {"capturable": True}, {"resumes": True}, {"lead": (2,)}):
    found = trained(0.5, **options)
    torch.testing.assert_close(found, plain.expand_as(found))
"""


def test_the_manuals_variant_needs_no_other_file(tmp_path):
    file = shutil.copytree(Path(psgd.__file__).parent, tmp_path / "psgd") / "_algorithm.py"
    source = file.read_text("utf-8")
    (diff,) = re.findall(r"(?s)```diff\n(.*?)```", MANUAL.read_text("utf-8"))
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
        assert source.count(old) == 1
        source = source.replace(old, new)
    file.write_text(source, "utf-8")
    subprocess.run([sys.executable, "-c", TRIAL], cwd=tmp_path, check=True)
