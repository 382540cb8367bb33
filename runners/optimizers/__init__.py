"""The optimizers that suites name, and the baselines that need code of ours."""
