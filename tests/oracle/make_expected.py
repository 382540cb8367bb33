"""Remake expected.npz and signatures.json: python tests/oracle/make_expected.py REFERENCE_FOLDER

The folder holds Xi-Lin Li's psgd.py (October 2025) and torch_optimizer_0_3/, from torch-optimizer 0.3.0.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from scenarios import SCENARIOS, signatures

sys.dont_write_bytecode = True
sys.path.insert(0, sys.argv[1])
reference = __import__("psgd")
assert not hasattr(reference, "Geometry"), "that folder has no psgd.py"
reference.Apollo = __import__("torch_optimizer_0_3.apollo").apollo.Apollo
reference.AccSGD = __import__("torch_optimizer_0_3.accsgd").accsgd.AccSGD

torch.manual_seed(0)
here = Path(__file__).parent
expected = {}
for key, (run, arguments, _) in SCENARIOS.items():
    runs = np.stack([torch.stack(run(reference, *arguments)).numpy() for _ in range(4)])
    expected[key] = runs.mean(0)
    distances = np.linalg.norm(runs[:, None] - runs[None], axis=-1).max((0, 1))
    expected[f"{key}-spread"] = distances / np.linalg.norm(expected[key], axis=-1)
np.savez_compressed(here / "expected.npz", **expected)
lines = [f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in signatures(reference).items()]
(here / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
