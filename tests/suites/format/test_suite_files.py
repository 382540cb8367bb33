import json
import math
import re

import numpy as np
import pytest
from harness_tools import ROOT, cli, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from psgd_bench.runners.planning.planner import make_plan
from psgd_bench.runners.planning.preflight import find_skips
from psgd_bench.suites import SuiteError, load_suite
from psgd_bench.suites.format.schema import TEMPLATE, shipped_suites

CLEAN = """\
steps: 1000
problems:
  - rosenbrock
optimizers:
  - name: kron_whiten
    lr: 0.001
    dQ: QEQ
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(content):
        (tmp_path / "s.yml").write_bytes(
            content if isinstance(content, bytes) else content.encode(errors="surrogatepass")
        )
        made = make_plan(load_suite(tmp_path / "s.yml"), "cpu", False)
        find_skips(made.entries, made.folder, made.imports)
        return made

    return plan


def keys(plan):
    return [entry.trial({}, 0, "final").key for entry in plan.entries]


@pytest.mark.parametrize(
    "content",
    [
        *[CLEAN.replace("0.001", number) for number in ("1e-3", "1E-3", "1.0e-3", '"0.001"', ".001", "+0.001")],
        *[CLEAN.replace("1000", number) for number in ("1e3", "1.0e3", "1_000", "'1000'", "01000")],
        *[CLEAN + f"    preconditioner_max_size: {word}\n" for word in ("inf", ".inf", ".Inf", "Infinity")],
        *[CLEAN + f"    preconditioner_dtype: {word}\n" for word in ("None", "null", "~", "")],
        *[CLEAN + f"    whiten_grad: {word}\n" for word in ("true", "True", "yes", "on")],
        *[CLEAN.replace("kron_whiten", name) for name in ("KronWhiten", "kron-whiten")],
        *[CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")],
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("dQ: QEQ", "dq: qeq"),
        CLEAN.replace("lr:", "lr_params:"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("\n", "\r\n"),
        "# café\n---\n" + CLEAN.replace("\n", "  # note\n") + "...\n",
        "x-base: &base {lr: 0.5, dQ: QEQ}\n" + CLEAN.replace("dQ: QEQ", "<<: *base"),
        json.dumps(
            {
                "steps": 1000,
                "problems": ["rosenbrock"],
                "optimizers": [{"name": "kron_whiten", "lr": 1e-3, "dQ": "QEQ"}],
            },
            indent="\t",
        ),
    ],
)
def test_spellings_give_the_clean_plan(plan, content):
    assert keys(plan(content)) == keys(plan(CLEAN))


def test_text_stays_text(plan, tmp_path):
    assert plan("name: 010\nwandb: {mode: off}\n" + CLEAN + "    label: no\n").entries[0].label == "no"
    suite = load_suite(tmp_path / "s.yml")
    assert (suite.name, suite.wandb.mode) == ("010", "off")


def with_optimizer(entry):
    return f"problems: [rosenbrock]\noptimizers:\n  - {entry}\n"


def with_problem(entry):
    return f"optimizers: [kron_whiten]\nproblems:\n  - {entry}\n"


BOMB = "x-0: &a0 [1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(f"x-{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20))


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("", 1, "empty"),
        *[(CLEAN.encode(name), 1, "save it as UTF-8") for name in ("utf-16-le", "utf-16-be", "utf-32")],
        *[(f"# çağ\n{CLEAN}".encode(name), 1, "save it as UTF-8") for name in ("cp1254", "mac_turkish")],
        ("- a\n", 1, "key: value"),
        ("steps: 5\n", 1, "no `problems`"),
        ("problems: []\noptimizers: [sgd]", 1, "list is empty"),
        (CLEAN + "steps: 5\n", 8, "duplicate key; it is also on line 1"),
        (CLEAN + "sedes: 5\n", 8, "Did you mean 'seeds'"),
        (CLEAN + "schedule: cosin\n", 8, "Did you mean 'cosine'"),
        (CLEAN + "    momentun: 0.5\n", 8, "Did you mean 'momentum'"),
        (CLEAN + "    momentum: 1.5\n", 8, r"momentum must be in \[0, 1\)"),
        (CLEAN + "    lr_params: 0.5\n", 8, "same setting"),
        (CLEAN + "    tune: {lr: [0.1, 1]}\n", 8, "only one of those"),
        (CLEAN + "\tmomentum: 0.5\n", 8, "tab"),
        (CLEAN + "---\n" + CLEAN, 9, "one document"),
        (CLEAN + "  - {name: kron_whiten}\n", 8, "duplicate label"),
        (CLEAN + "wandb: {project: a/b}\n", 8, "project"),
        (CLEAN.replace("0.001", "0,01"), 6, "decimal point"),
        (CLEAN.replace("0.001", "[0.1, 1]"), 6, "`sweep` or `tune`"),
        (CLEAN.replace("0.001", "-1"), 6, "greater than or equal to 0"),
        (CLEAN.replace("0.001", "true"), 6, "expected a number"),
        (CLEAN.replace("0.001", "!!python/object:os.system x"), 6, "tag"),
        (CLEAN.replace("1000", "2.5"), 1, "integer"),
        (CLEAN.replace("QEQ", "QEQQ"), 7, "Did you mean 'QEQ'"),
        (with_optimizer("adamww"), 3, "Did you mean 'adamw'"),
        (with_optimizer("{name: sgd, lr: 0,01}"), 3, "decimal point"),
        (with_optimizer("{name: sgd, tune: {lr: [0,01, 0,1]}}"), 3, "point"),
        (with_optimizer("{name: sgd, tune: {lr: {log: [0, 1]}}}"), 3, "above 0"),
        (with_optimizer("{name: adam, betas: [0.9, 2]}"), 3, "beta"),
        (with_optimizer("{name: soap, shampoo_bta: 0.9}"), 3, "Did you mean 'shampoo_beta'"),
        (with_optimizer("absent.py:Mine"), 3, "no file"),
        (with_optimizer("torch.optim:Adamm"), 3, "Did you mean 'Adam'"),
        (
            with_optimizer(
                "{name: sgd, tune: {"
                + ", ".join(f"{k}: {{log: [0.01, 0.9], points: 1000}}" for k in ("lr", "momentum", "dampening"))
                + "}}"
            ),
            3,
            "limit of 100,000",
        ),
        (with_problem("{name: cifar_resnet, dataset: digits, depth: 9}"), 3, "depth: depth must be 6n"),
        (with_problem("{name: gpt, dataset: absent.txt}"), 3, "no file"),
        (with_problem("{name: rosenbrock, optimizers: {kron_witen: {lr: 1}}}"), 3, "Did you mean 'kron_whiten'"),
        pytest.param(BOMB, 5, "limit of 50,000", id="aliases"),
        pytest.param("a: " + "[" * 5000, 1, "limit of 20", id="nesting"),
        pytest.param("#" * 2_000_000, 1, "limit of 256 KiB", id="huge"),
    ],
)
def test_mistakes_get_their_line_and_cause(plan, content, line, cause):
    with pytest.raises(SuiteError, match=rf"s\.yml:{line}: .*{cause}"):
        plan(content)


def test_a_bad_suite_exits_2_before_anything_runs(tmp_path):
    write(tmp_path / "s.yaml", CLEAN + "    momentum: 7\n")
    assert "s.yaml:8: momentum" in cli("run", "s.yaml", cwd=tmp_path, code=2).stderr
    assert "Did you mean 'smoke'" in cli("run", "smok", cwd=tmp_path, code=2).stderr
    assert not (tmp_path / "runs").exists()


def test_sweeps_labels_ranges_and_overrides(plan):
    made = plan("""
problems:
  - {name: quadratic, sweep: {dtype: [float32, bfloat16]}}
  - {name: rosenbrock, optimizers: {kron_newton: {momentum: 0.5, lr: 0.2}}}
optimizers:
  - {name: kron_newton, sweep: {dQ: all}}
  - {name: AdamW, label: Adam, betas: [0.9, 0.99], tune: {lr: {log: [1e-4, 1e-1], points: 4}}}
""")
    assert [problem.label for problem in made.problems] == [
        "quadratic[dtype=float32]",
        "quadratic[dtype=bfloat16]",
        "rosenbrock",
    ]
    assert len(made.entries) == 24 and made.entries[2].label == "kron_newton[dQ=QEQ]"
    assert made.entries[7].options["betas"] == [0.9, 0.99]
    assert made.entries[7].axes["lr"].values == [1e-4, 1e-3, 1e-2, 1e-1]
    assert made.entries[0].axes and made.entries[0].options["preconditioner_max_size"] == math.inf
    assert (made.entries[16].axes, made.entries[16].options["momentum"]) == ({}, 0.5)


def test_an_entry_that_cannot_run_is_skipped_with_the_reason(plan):
    made = plan("problems: [rosenbrock, {name: cifar_resnet, dataset: digits}]\noptimizers: [dense_newton]")
    allowed, refused = find_skips(made.entries, made.folder, [])
    assert allowed is None and "GB" in refused


STUDY = sorted((ROOT / "study").rglob("*.yaml"))


@pytest.mark.parametrize("path", [TEMPLATE, *shipped_suites().values(), *STUDY], ids=lambda path: path.stem)
def test_shipped_suites_are_valid(plan, path, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDS", str(tmp_path))
    for seed, name in enumerate(["train.bin", "val.bin"]):
        np.random.default_rng(seed).integers(50257, size=5000, dtype=np.uint16).tofile(tmp_path / name)
    # Stand-ins that need no download leave the rest of the suite to be checked.
    text = re.sub(r"dataset: [./]*cifar10[\w.-]*", "dataset: digits", path.read_text("utf-8"))
    assert plan(text.replace("tiny_shakespeare", "python_docs")).entries


WORDS = [
    "name",
    "lr",
    "sweep",
    "tune",
    "dQ",
    "all",
    "log",
    "linear",
    "points",
    "label",
    "steps",
    "dim",
    "dtype",
    "optimizers",
]
WORDS += [
    "momentum",
    "betas",
    "seed",
    "schedule",
    "trials",
    "seeds",
    "mode",
    "rosenbrock",
    "kron_whiten",
    "sgd",
    "adam",
    "<<",
]
SCALARS = st.sampled_from([*WORDS, None, True, "", 0, 1, -1, 3, 0.5, 1e308, 1e-320, "inf", "nan", 10**40]) | st.text(
    "ab ,.-[]é\x01\n", max_size=4
)
VALUES = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(st.sampled_from(WORDS), x, max_size=3), max_leaves=6
)
OPTIONS = st.dictionaries(st.sampled_from(WORDS[1:]), VALUES, max_size=2)
RANGES = st.fixed_dictionaries(
    {
        "tune": st.dictionaries(
            st.sampled_from(WORDS),
            st.fixed_dictionaries({"log": st.lists(SCALARS, min_size=2, max_size=2)}),
            max_size=1,
        )
    }
)
STRUCTURED = st.builds(
    lambda top, problem, name, options: json.dumps(
        {"problems": [{"name": "rosenbrock", **problem}], "optimizers": [{"name": name, **options}], **top}
    ),
    st.just({})
    | st.dictionaries(
        st.sampled_from(["tuning", "wandb", "steps", "name", "tolerances", "problems"]), VALUES, max_size=1
    ),
    st.just({}) | OPTIONS,
    st.sampled_from(["kron_whiten", "adam", "sgd"]),
    OPTIONS | RANGES,
)
EDITED = st.builds(
    lambda at, cut, text: CLEAN[:at] + text + CLEAN[at + cut :],
    st.integers(0, len(CLEAN)),
    st.integers(0, 9),
    st.text("\n\t -:{}[],&*!|>'\"%@#?\\0ae.\ufeff\x85", max_size=5),
)


@settings(max_examples=1500, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(STRUCTURED | EDITED | st.text(max_size=30) | st.binary(max_size=30))
def test_any_text_gives_a_plan_or_a_located_error(plan, content):
    try:
        assert plan(content).entries
    except SuiteError as error:
        assert "s.yml:" in str(error)


def test_the_template_shows_the_optimizers_to_start_with():
    assert {"kron", "muon", "adamw"} <= {item.name for item in load_suite(TEMPLATE).optimizers}
