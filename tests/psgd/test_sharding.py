"""Real gloo processes give what one process gives, also through a checkpoint."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from variants import LOOPBACK

from psgd._execution.sharding import assign

SCRIPT = Path(__file__).with_name("on_ranks.py")
SPEC = importlib.util.spec_from_file_location("on_ranks", SCRIPT)
SPEC.loader.exec_module(on_ranks := importlib.util.module_from_spec(SPEC))


def launch(folder, ranks):
    path = os.pathsep.join(map(str, (SCRIPT.parents[2], SCRIPT.parents[1])))  # As pytest has it.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    commands = [[sys.executable, "-W", "ignore", SCRIPT, folder, str(rank), str(ranks)] for rank in range(ranks)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(400) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{ranks}-{rank}.pt") for rank in range(ranks)]


@pytest.mark.filterwarnings("ignore:.*skipped a step", "ignore:torch.distributed is")
@pytest.mark.slow
def test_any_number_of_ranks_gives_one_process_s_result(tmp_path):
    alone = {case: on_ranks.train(*on_ranks.build(case), range(on_ranks.STEPS)) for case in on_ranks.CASES}
    assert all(result[-4:-2].tolist() == [7, 1] for result in alone.values())  # steps, and skipped steps
    for ranks in (2, 3):
        results = launch(tmp_path, ranks)
        for key in results[0]:
            each = torch.stack([found[key] for found in results])
            if key[2] == "owned":
                assert (each.sum(0) == 1).all() and each.any(1).all(), key
            else:
                torch.testing.assert_close(each, alone[key[0]].expand_as(each), rtol=1e-8, atol=1e-10, msg=str(key))
    for index, (case, mode) in enumerate((case, mode) for case in on_ranks.CASES for mode in ("fsdp", "ddp")):
        on_one = on_ranks.resumed(*on_ranks.build(case), tmp_path / f"{case}-{mode}", index % 3 == 0)
        torch.testing.assert_close(on_one, alone[case], rtol=1e-8, atol=1e-10)


def test_owners_balance_both_work_and_memory_and_never_change():
    costs = dict(enumerate([(10, 1), (1, 10)] * 4 + [(1, 1)] * 4))
    owners = assign(costs, {}, 2)
    assert [sum(costs[i][kind] for i in costs if owners[i]) for kind in (0, 1)] == [24, 24]
    assert assign(costs, {0: 1, 2: 1}, 3).items() >= {0: 1, 2: 1}.items()


def torchrun(folder, name, out):
    """Its ranks meet through files, as torch's own store would listen on every interface."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/{name}.agents"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    example = [Path(__file__).parents[2] / "examples/fsdp2_gpt.py", folder / "text.txt", f"--out={folder / out}"]
    command += [*example, "--steps=45", "--save-every=15", f"--meet=file://{folder}/{name}.ranks"]
    return subprocess.Popen(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_the_example_is_stopped_and_resumes_to_the_unbroken_loss(tmp_path):
    (tmp_path / "text.txt").write_text("".join(topics.values()), "utf-8")
    with torchrun(tmp_path, "unbroken", "first") as process:
        unbroken = process.stdout.readlines()
    with torchrun(tmp_path, "stopped", "second") as process:
        assert process.stdout.readline() == unbroken[0]
        process.terminate()
    with torchrun(tmp_path, "resumed", "second") as process:
        resumed = process.stdout.readlines()
    assert process.returncode == 0 and resumed in (unbroken[1:], unbroken[2:])
    assert len(unbroken) == 3 and float(unbroken[-1].split()[-1]) < 3  # It starts above 4.5.


@pytest.mark.slow
def test_the_benchmark_finds_that_each_of_two_ranks_has_about_half():
    command = [sys.executable, "-m", "benchmarks.sharding", "--models", "GPT, 4 layers, width 64"]
    printed = subprocess.run(command, cwd=SCRIPT.parents[2], stdout=subprocess.PIPE, text=True, check=True, timeout=300)
    shares = [int(share) for share in re.findall(r"(\d+)%", printed.stdout)]
    assert len(shares) == 4 and all(50 <= share <= 55 for share in shares)
