"""From a trial to its result, in a worker. Only `jobs` is for the main process too."""
