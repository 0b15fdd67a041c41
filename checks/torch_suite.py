"""Run torch's own DDP tests on two gloo ranks, stock and with every wrapper patched, and compare the outcomes.

    python checks/torch_suite.py [--cuda-on-cpu] [--verbose] [test name ...]

It fails on any difference that torch_suite_differences.py does not explain. That table was made with torch 2.13.
It needs `expecttest`, which torch's tests import, and a system that can fork.
"""

import argparse
import ast
import inspect
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import cuda_on_cpu
import torch
from torch_suite_differences import EXPLAINED

from gradpatch import registry
from gradpatch.options import Options

WORLD_SIZE = 2
SECONDS_PER_TEST = 120
SECONDS_AFTER_A_FAILURE = 1


@dataclass
class Outcome:
    verdict: str
    details: str = ""
    wrappers_patched: int = 0

    def __str__(self) -> str:
        errors = re.findall(r"^(?!Traceback)\S.*", self.details, re.MULTILINE)
        return f"{self.verdict}: {errors[0][:200]}" if errors else self.verdict


class Suite:
    """Imports the tests once, so that each forked rank starts at once."""

    def __init__(self, redirect_cuda: bool) -> None:
        os.environ.update(BACKEND="gloo", WORLD_SIZE=str(WORLD_SIZE), MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torch.set_num_threads(1)
        if redirect_cuda:
            cuda_on_cpu.lift_gpu_skips()
        from torch.testing._internal import common_distributed, common_utils
        from torch.testing._internal.distributed import distributed_test

        common_utils.SEED = 1234  # Otherwise set by torch's own command line.
        self._redirect_cuda = redirect_cuda
        self._common, self._tests = common_distributed, distributed_test
        self._case = type(
            "Case", (distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase), {}
        )

    def ddp_tests(self) -> list[str]:
        """The tests that mention DDP, themselves or through their helpers."""
        mentions = {
            node.name: {getattr(part, "attr", None) or getattr(part, "id", None) for part in ast.walk(node)}
            for node in ast.walk(ast.parse(inspect.getsource(self._tests)))
            if isinstance(node, ast.FunctionDef) and node.name.lstrip("_") not in ("init__", "forward")
        }
        reaching = {"DistributedDataParallel"}
        while more := {name for name, used in mentions.items() if used & reaching} - reaching:
            reaching |= more
        return sorted(name for name in reaching if name.startswith("test_") and hasattr(self._case, name))

    def run(self, name: str, patched: bool) -> Outcome:
        if getattr(getattr(self._case, name), "__unittest_skip__", False):
            return Outcome("skipped")
        self._common.initialize_temp_directories()
        self._tests.Barrier.init()
        context = multiprocessing.get_context("fork")
        wrappers = context.RawValue("i", 0)
        tracebacks = [context.Pipe() for _ in range(WORLD_SIZE)]
        with tempfile.TemporaryDirectory() as folder:
            ranks = [
                context.Process(target=self._run_rank, args=(rank, name, folder, pipe, wrappers if patched else None))
                for rank, (_, pipe) in enumerate(tracebacks)
            ]
            try:
                for rank in ranks:
                    rank.start()
                codes = self._exit_codes(ranks)
            finally:
                for rank in ranks:
                    if rank.is_alive():
                        rank.kill()
                        rank.join()
                self._common.cleanup_temp_dir()
            logs = "\n".join(log.read_text(errors="replace") for log in sorted(Path(folder).glob("*.log")))
        verdict = self._verdict(codes)
        if verdict in ("passed", "skipped"):
            return Outcome(verdict, "", wrappers.value)
        return Outcome(verdict, "\n".join(pipe.recv() for pipe, _ in tracebacks if pipe.poll()) or logs)

    def _run_rank(self, rank: int, name: str, folder: str, pipe, wrappers) -> None:
        os.chdir(folder)
        log = os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)

        def count(_wrapper) -> None:
            if rank == 0:
                wrappers.value += 1

        if self._redirect_cuda:
            cuda_on_cpu.fit_to_cpu(self._tests)
            cuda_on_cpu.redirect_to_cpu()
        if wrappers is not None:
            registry.patch_every_wrapper(Options(on_missing="ignore"), count)
        self._case._run(rank, name, f"{folder}/store", pipe)

    def _exit_codes(self, ranks: list) -> list[int | None]:
        deadline = time.monotonic() + SECONDS_PER_TEST
        while (running := [rank.sentinel for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
            wait(running, 0.2)
            if any(rank.exitcode for rank in ranks):
                deadline = min(deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE)
        return [rank.exitcode for rank in ranks]

    def _verdict(self, codes: list[int | None]) -> str:
        ended = {code for code in codes if code is not None}
        skips = {skip.exit_code for skip in self._common.TEST_SKIPS.values()}
        if ended - skips - {0}:
            return "failed"
        if ended & skips:
            return "skipped"
        return "timed out" if None in codes else "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tests", nargs="*", help="test names; by default, every test that uses DDP")
    parser.add_argument("--cuda-on-cpu", action="store_true", help="also run the tests that ask for GPUs, on the CPU")
    parser.add_argument("--verbose", action="store_true", help="print every outcome, and the tracebacks")
    arguments = parser.parse_args()

    suite = Suite(arguments.cuda_on_cpu)
    known = suite.ddp_tests()
    if unknown := set(arguments.tests) - set(known):
        parser.error(f"not among torch's DDP tests: {', '.join(sorted(unknown))}")
    tally: Counter[str] = Counter()
    for name in arguments.tests or known:
        stock, patched = suite.run(name, patched=False), suite.run(name, patched=True)
        kind = _compare(name, stock, patched)
        tally[kind] += 1
        if arguments.verbose or stock.verdict != patched.verdict or stock.verdict not in ("passed", "skipped"):
            print(f"{name}: {kind}\n    stock:   {stock}\n    patched: {patched}", flush=True)
        if kind.startswith("explained"):
            print(f"    why:     {EXPLAINED[name].why}", flush=True)
        if arguments.verbose and patched.details:
            print(stock.details + patched.details, flush=True)

    print(f"\ntorch {torch.__version__}, {tally.total()} DDP tests")
    for kind, count in sorted(tally.items()):
        print(f"{count:5}  {kind}")
    return 1 if tally["UNEXPLAINED"] or not tally["passed both ways"] else 0


def _compare(name: str, stock: Outcome, patched: Outcome) -> str:
    if str(stock) == str(patched):
        if stock.verdict == "passed" and not patched.wrappers_patched:
            return "passed both ways, but no wrapper was completed"
        return f"{stock.verdict} both ways"
    # An entry excuses one particular failure, not whatever else may go wrong in that test.
    if (entry := EXPLAINED.get(name)) and re.search(entry.sign, patched.details):
        return f"explained: {entry.kind}"
    return "UNEXPLAINED"


if __name__ == "__main__":
    sys.exit(main())
