"""From a suite to a plan. The plan is plain data; making it needs torch, and so a worker."""
