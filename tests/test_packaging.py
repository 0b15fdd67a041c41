"""The package as users get it."""

import os
import re
import shutil
import subprocess
import zipfile

import pytest
from packaging.version import Version

from support.ranks import ROOT, run_python

QUIET_IMPORT = """
import sys, torch
from torch.nn.modules import module
from torch.optim import optimizer
import gradpatch
assert "site" in gradpatch.__file__, gradpatch.__file__
loaded = {"lightning", "pytorch_lightning", "accelerate", "transformers", "rich", "torch._dynamo"} & set(sys.modules)
assert not loaded, loaded
assert not (module._global_forward_pre_hooks or module._global_module_registration_hooks)
assert not optimizer._global_optimizer_pre_hooks
import runpy
sys.argv = ["unused_branch.py"]
runpy.run_path("unused_branch.py", run_name="__main__")
"""


def test_the_oldest_environment_pins_each_lower_bound():
    project = (ROOT / "pyproject.toml").read_text().partition("[project]")[2]
    bounds = {(name, Version(bound)) for name, bound in re.findall(r'"([\w-]+)>=([\d.]+)"', project)}
    pins = re.findall(r"(?m)^([\w-]+)==([\d.]+)", (ROOT / "requirements" / "oldest.txt").read_text())
    assert bounds and bounds <= {(name, Version(pin)) for name, pin in pins}


@pytest.mark.slow
def test_the_wheel_is_whole_imports_quietly_and_trains(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ["src", "integrations"]:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ["pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, source)
    wanted = {str(path.relative_to(source / "src")) for path in (source / "src").rglob("*.*")}
    wanted |= {f"gradpatch/integrations/{path.name}" for path in (source / "integrations").iterdir()}

    run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source).check_returncode()
    with zipfile.ZipFile(next(tmp_path.glob("gradpatch-*.whl"))) as wheel:
        assert wanted <= set(wheel.namelist())
        wheel.extractall(site)

    for name in ["launch.py", "unused_branch.py"]:
        shutil.copy(ROOT / "examples" / name, tmp_path)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    result = run_python("-c", QUIET_IMPORT, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL)
    assert result.returncode == 0 and "Replicas differ by 0." in result.stdout, result.stdout

    result = run_python("-m", "gradpatch", "check", cwd=tmp_path, env=environment, seconds=240)
    assert result.returncode == 0 and "2 ranks over gloo" in result.stdout and " skipped.\n" in result.stdout, (
        result.stdout
    )
