import re

import pytest
import torch
from harness_tools import ROOT
from variants import bowl, flat, parameters

import psgd
from psgd import _torch_private


def without_private_interfaces(monkeypatch):
    for name in vars(_torch_private):
        if name.startswith("HAS_"):
            monkeypatch.setattr(_torch_private, name, False)


@pytest.mark.parametrize(
    ("cls", "options"),
    [(psgd.KronWhiten, {"momentum": 0.9}), (psgd.KronNewton, {"exact_hessian_vector_product": False})],
)
def test_the_public_fallbacks_give_the_same_steps(monkeypatch, cls, options):
    def trained():
        params = parameters([(160, 200), (5,)], torch.float32)
        optimizer = cls(params, seed=0, **options)
        for p in params:
            p.grad = torch.ones_like(p)  # Stale, so the closure's own loss must be differentiated.
        for _ in range(3):
            optimizer.step(lambda: bowl(params))
        return flat(params)

    expected = trained()
    without_private_interfaces(monkeypatch)
    torch.testing.assert_close(trained(), expected, rtol=1e-4, atol=1e-4)


def test_the_fallback_binds_a_stacks_tensors(entry, run, monkeypatch):
    made = entry("cifar_resnet", "kron_whiten", top="steps: 2")
    trials = [made.trial({"lr": 0.01}, seed, "tune") for seed in range(3)]
    expected = [result.curve for result in run(*trials)]
    without_private_interfaces(monkeypatch)
    assert [result.curve for result in run(*trials)] == expected


def test_no_other_module_uses_them():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|torch\.ops|\._version\b|module\._(parameters|buffers)")
    sources = [path for top in ("psgd", "runners", "suites") for path in (ROOT / top).rglob("*.py")]
    code = {
        path.name: re.sub(r'"[^"\n]*"', "", path.read_text("utf-8")) for path in sources if path.name != "__init__.py"
    }
    assert [name for name, text in code.items() if private.search(text)] == ["_torch_private.py"]
