"""What came out: the stored trials of a run, as pandas frames."""

from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.view import Results, load_results

__all__ = ["Results", "StoreError", "load_results"]
