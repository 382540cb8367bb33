from dataclasses import replace

import pytest

from benchmarks import report
from psgd_bench.results.storage.records import Result
from psgd_bench.results.storage.store import Store


@pytest.fixture(scope="session")
def invented(tmp_path_factory):
    """Three contestants on two problems, with searches, a spike, a failure, and the reference at two lengths."""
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
        third.label = manifest.entries[5].label = "</script><b>x</b> $a$ 'q'"
        store.set_manifest(manifest)
    return folder
