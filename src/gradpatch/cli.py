"""The `gradpatch` command."""

import argparse
import sys
from collections.abc import Sequence

from gradpatch import __version__
from gradpatch.check import command as check_command
from gradpatch.coverage.report import command as report_command
from gradpatch.errors import GradPatchError
from gradpatch.runner import command as run_command


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "report":
            return report_command.run(arguments)
        if arguments.command == "check":
            return check_command.run(arguments)
        run_script = run_command.prepare(arguments)
    except GradPatchError as error:
        print(f"gradpatch {arguments.command}: {error}", file=sys.stderr)
        return 1 if arguments.command == "report" else 2  # `report` keeps 2 for --fail-under.
    run_script()  # Whatever the script raises is its own, and keeps its traceback.
    return 0


def _parser() -> argparse.ArgumentParser:
    # With abbreviations, argparse would reject a script's argument that resembles two of ours.
    parser = argparse.ArgumentParser(
        prog="gradpatch",
        description="Exact DistributedDataParallel training, whichever gradients are missing.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gradpatch {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module, purpose in (
        ("run", run_command, "run a script, and patch every DDP or FSDP2 model that it builds"),
        ("report", report_command, "print a saved coverage report"),
        ("check", check_command, "hold gradpatch against one process, on this hardware"),
    ):
        description = f"{purpose[0].upper()}{purpose[1:]}."
        module.add_arguments(commands.add_parser(name, help=purpose, description=description, allow_abbrev=False))
    return parser
