import runpy
import sys
import types

import pytest

from support.ranks import ROOT, on_ranks


def test_a_ranks_error_is_one_write_so_that_two_cannot_share_a_line(tmp_path):
    def fail(rank, stock):
        raise RuntimeError("It broke. Here is more.")

    def work(rank):
        launch, writes = runpy.run_path(str(ROOT / "examples" / "launch.py")), []
        sys.stdout = types.SimpleNamespace(write=writes.append, flush=lambda: None)
        with pytest.raises(SystemExit):
            launch["_rank"](fail, True, 0, 1, str(tmp_path))
        return writes

    assert on_ranks(work, ranks=1, init=False) == [["Stock torch fails on rank 0: It broke.\n"]]
