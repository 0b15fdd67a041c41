"""One torchrun node on each host."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from network import INTERFACE, Host

GROUP_TIMEOUT = 20
_LONGEST_WAIT = 120
# torchrun's workers leave its process group. In a PID namespace they die with it, and it dies with this process.
_CONTAINED = ["setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--mount-proc", "--kill-child"]
_ports = itertools.count(29500)  # A killed job's port may linger.


class CheckFailed(Exception):
    pass


@contextlib.contextmanager
def running_nodes(hosts: list[Host], ranks_per_node: int, folder: Path) -> Iterator[list[subprocess.Popen]]:
    """Prints the nodes' logs if the block fails."""
    folder.mkdir(exist_ok=True)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(hosts)}"]
    torchrun += [f"--nproc-per-node={ranks_per_node}", f"--master-addr={hosts[0].address}"]
    torchrun += [f"--master-port={next(_ports)}"]
    script = [str(Path(__file__).with_name("train.py")), str(folder), str(GROUP_TIMEOUT)]
    nodes = []
    try:
        for number, host in enumerate(hosts):
            command = [*_CONTAINED, *torchrun, f"--node-rank={number}", *script]
            with (folder / f"node-{number}.log").open("w") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                nodes.append(host.inside(subprocess.Popen, command, env=environment, **streams))
        yield nodes
    except CheckFailed:
        for path in sorted(folder.glob("node-*.log")):
            print(f"--- {path.name}\n{path.read_text()[-6000:]}", file=sys.stderr)
        raise
    finally:
        for node in nodes:
            node.kill()
            node.wait()


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while not condition():
        if time.monotonic() > deadline:
            raise CheckFailed(f"waited {_LONGEST_WAIT} s for {what}")
        time.sleep(0.01)
