"""From stored trials to scores, verdicts and warnings."""
