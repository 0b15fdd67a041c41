import importlib
import sys

import pytest

from support.ranks import on_ranks


def import_without(adapter, *packages):
    """Call it in a fork. None in `sys.modules` makes an import fail as if the package were not installed."""
    for name in [*sys.modules, *packages]:
        if name.partition(".")[0] in packages:
            sys.modules[name] = None
    sys.modules.pop(f"gradpatch.integrations.{adapter}", None)
    return importlib.import_module(f"gradpatch.integrations.{adapter}")


@pytest.mark.parametrize(
    ("adapter", "packages"),
    [
        ("lightning", ["lightning", "pytorch_lightning"]),
        ("accelerate", ["accelerate"]),
        ("transformers", ["transformers"]),
        ("transformers", ["accelerate"]),
    ],
)
def test_a_missing_framework_names_the_extra(adapter, packages):
    def work(rank):
        with pytest.raises(ImportError, match=rf"gradpatch\[{adapter}\]"):
            import_without(adapter, *packages)

    on_ranks(work, ranks=1, init=False)


@pytest.mark.parametrize(
    ("present", "absent"), [("lightning.pytorch", "pytorch_lightning"), ("pytorch_lightning", "lightning")]
)
def test_either_lightning_package_is_enough(present, absent):
    package = pytest.importorskip(present)

    def work(rank):
        callback = import_without("lightning", absent).GradPatchCallback()
        return isinstance(callback, package.Callback) and callback in package.Trainer(callbacks=callback).callbacks

    assert on_ranks(work, ranks=1, init=False) == [True]
