"""The `gpumagic` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from . import __version__
from .core.errors import UsageError
from .core.notices import encodable
from .lint.files import lint_file, walk
from .lint.tokens import SILENCER

CLEAN, FINDINGS, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns the exit status."""
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:
        return BAD_USAGE if stop.code else CLEAN
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FINDINGS
    except KeyboardInterrupt:
        return INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpumagic")
    parser.add_argument("--version", action="version", version=f"gpumagic {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    lint = commands.add_parser(
        "lint",
        help="find kernel launches that no launch check follows",
        description="Finds kernel launches that no launch check follows.",
        epilog=f"The comment `// {SILENCER}` silences one finding. "
        "Exit status: 0 clean, 1 findings, 2 bad usage or a file that cannot be read.",
    )
    lint.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a file, or a directory to search for .cu, .cuh and .ipynb files",
    )
    lint.add_argument(
        "--check",
        action="append",
        default=[],
        type=_check_name,
        metavar="NAME",
        help="a macro or function of yours that counts as a launch check (repeatable)",
    )
    lint.set_defaults(run=_lint)

    doctor = commands.add_parser(
        "doctor",
        help="show the driver, GPUs and libraries, and the fix for what is wrong",
        description="Shows the driver, the GPUs and the libraries, and the fix for what is wrong.",
        epilog="Exit status: 0 all is well, 1 something is wrong, 2 bad usage.",
    )
    doctor.add_argument(
        "--check",
        action="store_true",
        help="also try guards, overlap and one deliberate fault, in a child process",
    )
    doctor.add_argument(
        "--device",
        type=_ordinal,
        metavar="N",
        help="the CUDA ordinal of the GPU that --check uses (default: 0)",
    )
    doctor.set_defaults(run=_doctor)
    return parser


def _ordinal(text: str) -> int:
    number = text.lower().removeprefix("cuda:")
    if not number.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a CUDA ordinal, such as 0")
    return int(number)


def _doctor(arguments: argparse.Namespace) -> int:
    if arguments.device is not None and not arguments.check:
        _say("gpumagic doctor: --device goes with --check", sys.stderr)
        return BAD_USAGE
    from . import doctor

    return CLEAN if doctor.run(arguments.check, arguments.device) else FINDINGS


def _check_name(text: str) -> str:
    name = text.removesuffix("()").rpartition("::")[2]
    if not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of one macro or function")
    return name


def _lint(arguments: argparse.Namespace) -> int:
    status = CLEAN

    def refuse(path: object, reason: object) -> None:
        nonlocal status
        status = BAD_USAGE
        _say(f"gpumagic lint: {path}: {reason}", sys.stderr)

    paths = walk(arguments.paths, lambda error: refuse(error.filename, error.strerror))
    if not paths:
        _say("gpumagic lint: found no .cu, .cuh or .ipynb files", sys.stderr)
    for path in paths:
        try:
            reports = lint_file(path, arguments.check)
        except OSError as error:
            refuse(path, error.strerror)
        except UsageError as error:
            refuse(path, error)
        else:
            for line, column, message in reports:
                _say(f"{path}:{line}:{column}: {message}", sys.stdout)
                status = max(status, FINDINGS)
    return status


def _say(text: str, stream: TextIO) -> None:
    print(encodable(text, stream), file=stream)
