"""The `gpumagic` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from . import __version__
from .core.errors import UsageError
from .lint.files import lint_file, walk
from .lint.tokens import SILENCER

CLEAN, FINDINGS, BAD_USAGE = 0, 1, 2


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
    return parser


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
    # A file's or kernel's name may hold characters that the terminal cannot encode.
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
