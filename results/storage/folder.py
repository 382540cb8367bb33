"""The names that a run gives to what it writes in its folder.

Only the store must be kept. The report, its figures and offline W&B runs are made from it. Between runs, the status
file, the checkpoints of unfinished trials and the output of a script's trials are safe to delete.
"""

STORE = "results.sqlite"
LOCK = ".lock"
STATUS = ".status.json"
CHECKPOINTS = "checkpoints"
# It has a folder for each trial of a script.
TRIALS = "trials"
# A folder with the store as it was before a migration.
EARLIER_FORMAT = "before-upgrade"
REPORT = "report.html"
FIGURES = "figures"
WANDB = "wandb"

OUTPUTS = frozenset(
    {STORE, f"{STORE}-journal", LOCK, STATUS, CHECKPOINTS, TRIALS, EARLIER_FORMAT, REPORT, FIGURES, WANDB}
)
