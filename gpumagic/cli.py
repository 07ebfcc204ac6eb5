"""The `gpumagic` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from . import __version__
from .core.errors import UsageError
from .core.notices import encodable
from .lint.files import lint_file, walk
from .lint.headers import Headers
from .lint.tokens import SILENCER

CLEAN, FINDINGS, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130
_LINT_HINT = "(name a check of your own with lint's --check NAME)"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns the exit status."""
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:
        return BAD_USAGE if stop.code else CLEAN
    if arguments.run == _run:  # the program's interrupts and broken pipes are its own
        return _run(arguments)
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

    run = commands.add_parser(
        "run",
        help="run a script, a module or a command, and report a GPU fault with its Python stack",
        description="Runs a program as Python would, and watches its GPU calls. At its end it "
        "waits for their work, and fails if that did. Any flag but --nan puts it under a guard. "
        "Its Python children are watched too, and inherit --check, --races and --nan.",
        usage="gpumagic run [flags] SCRIPT | -m MODULE | COMMAND [ARGS ...]",
        allow_abbrev=False,
    )
    run.add_argument("--device", metavar="D", help="as in a header: 1, cuda:1, 0,1, auto, local")
    run.add_argument("--stream", metavar="NAMES", help="named streams, one for each device")
    run.add_argument("--priority", choices=["high", "normal"], help="of those streams")
    run.add_argument("--time", action="store_true", help="print the GPU's time and the host's")
    run.add_argument("--check", action="store_true", help="refuse bad indices and launches")
    run.add_argument("--races", action="store_true", help="as --check, and find data races too")
    run.add_argument("--nan", action="store_true", help="name the operation where a NaN began")
    finer = run.add_mutually_exclusive_group()
    finer.add_argument("--trace", action="store_true", help="mark every watched call")
    finer.add_argument("--step", action="store_true", help="wait after every call and operation")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and its arguments")
    run.set_defaults(run=_run)

    simulate = commands.add_parser(
        "simulate",
        help="run a script, a module or a command on simulated GPUs",
        description="Runs a program on GPUs that are simulated on the CPU, and keeps its exit "
        "status. Every Python process that it starts has them, such as a notebook's kernel.",
        usage="gpumagic simulate [--gpus N] SCRIPT | -m MODULE | COMMAND [ARGS ...]",
        allow_abbrev=False,
    )
    simulate.add_argument("--gpus", type=int, default=2, metavar="N", help="default: 2")
    simulate.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    simulate.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="or a command")
    simulate.set_defaults(run=_simulate)

    status = commands.add_parser(
        "status", help="show the GPUs, as %%gpu does", description="Shows the GPUs, as %gpu does."
    )
    status.add_argument("--json", action="store_true", help="print it as JSON")
    status.set_defaults(run=_status)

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
        help="a file, or a directory to search for .cu, .cuh, .py and .ipynb files",
    )
    lint.add_argument(
        "--check",
        action="append",
        default=[],
        type=_check_name,
        metavar="NAME",
        help="a macro or function of yours that counts as a launch check (repeatable)",
    )
    lint.add_argument(
        "-I",
        dest="folders",
        action="append",
        default=[],
        type=_include_folder,
        metavar="DIR",
        help='a directory to search for the headers of #include "..." (repeatable)',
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


def _simulate(arguments: argparse.Namespace) -> int:
    from .simulate import simulate

    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if arguments.module:
        words = ["-m", *arguments.module, *arguments.words]
    try:
        simulate(arguments.gpus, words)
    except UsageError as error:
        _say(f"gpumagic simulate: {error}", sys.stderr)
    return BAD_USAGE


def _run(arguments: argparse.Namespace) -> int:
    from .run import STANDARD_INPUT, is_command, run, run_command
    from .runtime.request import Request

    is_module = arguments.module is not None
    words = [*(arguments.module or ()), *arguments.script]
    words = words[1:] if words[:1] == ["--"] else words
    command = bool(words) and not is_module and is_command(words[0])
    is_script = bool(words) and (words[0] == STANDARD_INPUT or os.path.exists(words[0]))
    if not words or not (is_module or command or is_script):
        problem = (
            f"there is no file {words[0]!r}, and no such command"
            if words
            else "name a script, a command, or -m MODULE"
        )
        _say(f"gpumagic run: {problem}", sys.stderr)
        return BAD_USAGE
    devices, streams = (
        tuple(text.split(",")) if text else () for text in (arguments.device, arguments.stream)
    )
    switches = [name for name in ("check", "races", "nan") if getattr(arguments, name)]
    checks = Request(check=arguments.check, races=arguments.races)
    flags = {name: getattr(arguments, name) for name in ("priority", "trace", "step", "time")}
    request = checks._replace(devices=devices, streams=streams, **flags)
    if command and request != checks:
        _say(
            "gpumagic run: with a command, only --check, --races and --nan can be given. The "
            "others guard one process: put gpumagic run before the script that the command starts",
            sys.stderr,
        )
        return BAD_USAGE
    if command:
        try:
            run_command(words, switches)
        except OSError as error:
            _say(f"gpumagic run: {words[0]}: {error.strerror}", sys.stderr)
            return BAD_USAGE
    guard = None if request == Request() else request
    return run(words[0], is_module, words[1:], guard, switches)


def _status(arguments: argparse.Namespace) -> int:
    from .monitor.reading import status

    found = status()
    _say(json.dumps(found.to_dict(), indent=2) if arguments.json else repr(found), sys.stdout)
    return CLEAN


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


def _include_folder(text: str) -> Path:
    if not os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a directory")
    return Path(text)


def _lint(arguments: argparse.Namespace) -> int:
    status = CLEAN

    def refuse(path: object, reason: object) -> None:
        nonlocal status
        status = BAD_USAGE
        _say(f"gpumagic lint: {path}: {reason}", sys.stderr)

    paths = walk(arguments.paths, lambda error: refuse(error.filename, error.strerror))
    headers, read_cuda = Headers(arguments.folders), False
    for path in paths:
        try:
            result = lint_file(path, arguments.check, headers)
        except OSError as error:
            refuse(path, error.strerror)
        except UsageError as error:
            refuse(path, error)
        else:
            read_cuda |= result.has_cuda
            for reason, header in result.skipped.items():
                note = f'findings may be wrong: "{header}" was not read: {reason}'
                _say(f"gpumagic lint: {path}: {note}", sys.stderr)
            for line, column, message in result.reports:
                _say(f"{path}:{line}:{column}: {message} {_LINT_HINT}", sys.stdout)
                status = max(status, FINDINGS)
    if not read_cuda and status == CLEAN:
        _say("gpumagic lint: read no CUDA, so nothing was checked", sys.stderr)
    return status


def _say(text: str, stream: TextIO) -> None:
    print(encodable(text, stream), file=stream)
