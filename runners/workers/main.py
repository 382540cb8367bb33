"""A worker process: it answers its parent's calls, one at a time."""

import traceback
import warnings
from functools import cache

from psgd_bench.results.storage.errors import StoreError, WriteError
from psgd_bench.runners.progress import print_over_display
from psgd_bench.runners.training.jobs import TrialFailed
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.process import Parent
from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.variables import scrub_output, scrubbed


@cache
def _start_up() -> None:
    with calls.importing():
        calls.import_torch()
    warnings.filterwarnings("ignore", module="psgd")  # Skipped steps are counted in the results instead.


def main() -> None:
    parent = Parent(dies_at_once=True)
    calls.emit = parent.send
    print_over_display()
    scrub_output()
    while True:
        try:
            _start_up()
            function, arguments, options = parent.receive()
            value = function(*arguments, **options)
            if function is not calls.preload:
                parent.send(calls.Returned(value))
        except (SuiteError, StoreError, WriteError, TrialFailed) as error:
            error.args = scrubbed(error.args)
            parent.send(error)
        except Exception:
            parent.send(calls.HarnessCrash(scrubbed(traceback.format_exc())))
            return


if __name__ == "__main__":
    main()
