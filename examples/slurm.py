"""Runs suite.yaml on Slurm jobs. Each worker retires a little before its job ends, and `adapt` submits another."""

from dask_jobqueue import SLURMCluster

from psgd_bench.runners import run_suite

with SLURMCluster(
    cores=1,
    memory="16GB",
    walltime="04:00:00",
    job_extra_directives=["--gres=gpu:1"],
    interface="ib0",  # The network that this machine shares with the nodes.
    scheduler_options={"dashboard_address": "127.0.0.1:0"},
    worker_extra_args=["--lifetime", "230m", "--lifetime-stagger", "4m", "--dashboard-address", "127.0.0.1:0"],
) as cluster:
    cluster.adapt(minimum_jobs=1, maximum_jobs=8)
    run_suite("suite.yaml", scheduler=cluster.scheduler_address, device="cuda")
