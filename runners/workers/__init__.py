"""From trials to processes, on this machine or on a cluster. No torch."""
