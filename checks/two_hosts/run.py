"""Train on two hosts over a slow link, kill one, resume, and compare the weights with those of one process.

    sudo python checks/two_hosts/run.py

The hosts are network namespaces of this process, so the machine's own network is not touched. It needs Linux, root,
iproute2 (ip, tc), util-linux (unshare, setpriv), and either netem or /dev/net/tun.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import workload
from job import GROUP_TIMEOUT, CheckFailed, running_nodes, wait_until
from network import Host, linked_hosts, round_trip_ms

KILL_AFTER_STEP = 13
TOLERANCE = 1e-13  # float64, summed in another order.


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise CheckFailed(complaint)


def train_to_the_end(hosts: list[Host], options: argparse.Namespace, folder: Path, resuming: bool) -> None:
    world_size = len(hosts) * options.ranks_per_node
    with running_nodes(hosts, options.ranks_per_node, folder) as nodes:
        wait_until(lambda: (codes := [node.poll() for node in nodes]) == [0, 0] or any(codes), "the nodes to finish")
        require(not any(node.returncode for node in nodes), "a node failed")
    results = [torch.load(folder / f"result-{rank}.pt", weights_only=True) for rank in range(world_size)]
    first = results[0]
    require((first["first_step"] > 0) == resuming, f"the job began at step {first['first_step']}")
    print(
        f"  steps {first['first_step'] + 1} to {workload.STEPS} on {world_size} ranks, {first['step_ms']:.0f} ms each"
    )

    require(all(result["is_separate"] for result in results), "the control group did not connect")
    require(all(result["ranks_counted"] == world_size for result in results), "a control message missed a rank")
    require(first["control_ms"] >= options.delay_ms, "a control message was too quick to have crossed the link")
    print(f"  the control group has connected on every rank; a sum over it takes {first['control_ms']:.0f} ms")

    reference = workload.one_process_weights(world_size)
    for name in reference:
        require(all(result["weights"][name].equal(first["weights"][name]) for result in results), f"{name} drifted")
    error = torch.stack([(first["weights"][name] - value).abs().max() for name, value in reference.items()]).max()
    require(error <= TOLERANCE, f"the weights are {error:.1e} from those of one process")
    print(f"  replicas are bit-identical, and at most {error:.1e} from one process")


def lose_a_node(hosts: list[Host], options: argparse.Namespace, folder: Path) -> None:
    with running_nodes(hosts, options.ranks_per_node, folder) as (survivor, victim):
        marker = folder / f"done-{KILL_AFTER_STEP}"
        wait_until(lambda: marker.exists() or survivor.poll() or victim.poll(), f"step {KILL_AFTER_STEP}")
        require(survivor.poll() is None and victim.poll() is None, "a node ended before the kill")
        if options.silent:
            hosts[1].unplug()
        victim.kill()
        killed_at = time.time()
        wait_until(lambda: survivor.poll() is not None, "the survivor to end")
        ended_after = time.time() - killed_at
        require(survivor.returncode, "the survivor ended as if all were well")

        # torchrun ends a node's other ranks once one has failed, so not every rank gets to report.
        reports = [path for rank in range(options.ranks_per_node) if (path := folder / f"error-{rank}.txt").exists()]
        errors = [text for path in reports if (text := path.read_text())]
        require(errors and all(text.startswith("GradPatchError:") for text in errors), f"the survivor said {errors}")
        raised_after = min(path.stat().st_mtime for path in reports) - killed_at
        require(raised_after < GROUP_TIMEOUT + 5, f"the error took {raised_after:.0f} s, more than the timeout")
        if options.silent:
            require_stall_report(folder / "node-0.log", errors)
    hosts[1].plug_in()
    print(f"  node 1 killed after step {len(list(folder.glob('done-*')))}")
    print(f"  node 0 raised {raised_after:.1f} s later, and exited with {survivor.returncode} at {ended_after:.1f} s:")
    print(f"    {errors[0]}")


def require_stall_report(log: Path, errors: list[str]) -> None:
    reports = log.read_text().count("gradpatch: no progress for")
    require(reports == 1, f"the survivor logged {reports} stall reports")
    require(all("not answer" in text and "train.py:" in text for text in errors), "an error lacks the stall's table")
    print("  node 0 logged one stall report, and its errors repeat the table")


def check(options: argparse.Namespace) -> None:
    require(sys.platform == "linux" and os.geteuid() == 0, "making network namespaces needs root on Linux")
    missing = [tool for tool in ("ip", "tc", "unshare", "setpriv") if shutil.which(tool) is None]
    require(not missing, f"{', '.join(missing)} not found: install iproute2 and util-linux")
    with tempfile.TemporaryDirectory(prefix="two-hosts-") as scratch, linked_hosts(options.delay_ms) as (hosts, method):
        round_trip = round_trip_ms(hosts)
        print(f"Link: {options.delay_ms:g} ms each way by {method}; measured round trip {round_trip:.1f} ms")
        require(round_trip >= 1.9 * options.delay_ms, "the link is not delayed")
        print("An undisturbed run")
        train_to_the_end(hosts, options, Path(scratch, "undisturbed"), resuming=False)
        print("A run that loses a node" + (", without a word" if options.silent else ""))
        lose_a_node(hosts, options, Path(scratch, "interrupted"))
        print("Both nodes restarted from the checkpoint")
        train_to_the_end(hosts, options, Path(scratch, "interrupted"), resuming=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--delay-ms", type=float, default=10, help="each way (default: 10)")
    parser.add_argument("--ranks-per-node", type=int, default=2, help="(default: 2)")
    parser.add_argument("--silent", action="store_true", help="unplug the node first, so that only a timeout tells")
    options = parser.parse_args()
    if options.delay_ms < 1 or options.ranks_per_node < 1:
        parser.error("--delay-ms and --ranks-per-node must be at least 1")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("FAILED: terminated"))  # Unwinds, and so cleans up.
    try:
        check(options)
    except subprocess.CalledProcessError as failure:
        sys.exit(f"FAILED: {' '.join(failure.cmd)}: {failure.stderr}")
    except (CheckFailed, OSError) as failure:
        sys.exit(f"FAILED: {failure}")
    print("Passed")


if __name__ == "__main__":
    main()
