import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from benchmarks import report
from psgd_bench.results import load_results
from psgd_bench.results.report import page as page_module
from psgd_bench.results.report import page_data
from psgd_bench.results.storage.records import Result
from psgd_bench.results.storage.store import Store


def diverge(store, entry):
    """Two final seeds at different steps, and two tuning trials that lie on one another at the highest rate."""
    for order, (name, run) in enumerate(store.trials(entry.final_ids[2:4]).items()):
        steps = 300 * (order + 1)
        outcome = replace(run.outcome, status="diverged", score=None, steps=steps, divergence="loss_not_finite")
        store.add([(name, Result(run.trial, outcome, run.curve()[:steps]))])
    for order, run in enumerate(store.trials(entry.tune_ids[:2]).values()):
        trial = replace(run.trial, options={"lr": 10.0, "momentum": 0.1 * order, "weight_decay": 0.0})
        outcome = replace(run.outcome, status="diverged", score=None, steps=60, divergence="ran_away")
        store.add([(trial.key, Result(trial, outcome, run.curve()[:2]))])
        entry.tune_ids[order] = trial.key


@pytest.fixture(scope="session")
def invented(tmp_path_factory):
    """Three contestants on two problems, with searches, a spike, lost trials, and the reference at two lengths."""
    folder = tmp_path_factory.mktemp("invented") / "my results"
    report.invent(folder, 3, 1001, problems=2)
    with Store(folder) as store:
        manifest = store.manifest()
        reference, rival, third = manifest.entries[:3]
        for name, run in store.trials(rival.final_ids).items():
            curve = run.curve()
            curve[234]["val_loss"] = 7.75
            store.add([(name, Result(run.trial, run.outcome, curve))])
        for name, run in store.trials(third.final_ids[:1]).items():
            outcome = replace(run.outcome, status="failed", score=None, error="Traceback\n</script><img src=x>")
            store.add([(name, Result(run.trial, outcome, run.curve()[:9]))])
        for run in store.trials(reference.final_ids).values():
            trial, score = (
                replace(run.trial, steps=250, phase="speedup"),
                run.outcome.score + 1 + run.trial.seed**2 / 50,
            )
            store.add([(trial.key, Result(trial, replace(run.outcome, score=score), run.curve()))])
            reference.speedup_ids.append(trial.key)
        diverge(store, manifest.entries[4])
        third.label = manifest.entries[5].label = "</script><b>x</b> $a$ 'q'"
        store.set_manifest(manifest)
    return folder


@pytest.fixture(scope="session")
def path(invented):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page_module, "write_gallery", lambda *_: None)
        for mark, allowance in page_data._ALLOWANCES.items():  # As thin as on the largest page.
            patch.setitem(page_data._ALLOWANCES, mark, replace(allowance, points=0))
        return load_results(invented).report()


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=report.QUIET_BROWSER)


@pytest.fixture
def open_page(browser, path):
    """A test also fails on a console message, an error or a request."""
    troubles, pages = [], []

    def open_page(path=path, view="", **options):
        pages.append(page := browser.new_page(**({"viewport": {"width": 1280, "height": 900}} | options)))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda found: troubles.append(str(found)))
        own = (path.as_uri(), "blob:", "data:")
        page.on("request", lambda request: request.url.startswith(own) or troubles.append(request.url))
        page.goto(path.as_uri() + view)
        if options.get("java_script_enabled", True):
            page.wait_for_selector("figure[data-drawn]")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert troubles == []
