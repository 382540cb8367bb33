"""torchrun, with a meeting place on a loopback port of its own: `launch RANKS MODULE ARGUMENTS...`.

So all ranks are on one machine, and any address or port in the suite's `launcher` is ignored. It is tested only with
gloo on CPUs.
"""

import os
import socket
import sys

from psgd_bench.common.prctl import die_with_parent

_LOOPBACK = "127.0.0.1"


def main() -> None:
    die_with_parent()  # In case the keeper itself is killed.
    from torch.distributed import TCPStore, run

    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface
    # torch would listen on every interface. torchrun shares a server that this process has on the same port.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    server = TCPStore(_LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    meeting = [f"--master-addr={_LOOPBACK}", f"--master-port={port}", f"--local-addr={_LOOPBACK}"]
    # -P, as for a worker. After "--", torchrun takes none of the script's arguments for its own.
    command = ["--no-python", "--", sys.executable, "-P", "-m", *sys.argv[2:]]
    run.main([f"--nproc-per-node={sys.argv[1]}", *meeting, *command])
    del server


if __name__ == "__main__":
    main()
