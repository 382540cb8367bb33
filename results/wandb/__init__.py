"""Results as W&B runs."""
