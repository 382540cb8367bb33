"""The stored formats.

    The store         2   VERSION in migrations.py
    Baselines         1   VERSION in baseline.py
    Checkpoints       3   VERSION in runners/training/checkpoints.py
    Optimizer state   3   STATE_VERSION in psgd/_execution/saving.py

An older format opens, though a trial starts over rather than resume from an older checkpoint. A newer format is refused
and left untouched. Loading a store, a baseline or a checkpoint runs no code from it.
"""
