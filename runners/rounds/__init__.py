"""From a plan to trials: searches, reuse and stacks. No torch."""
