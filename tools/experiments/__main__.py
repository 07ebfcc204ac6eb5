"""What a part's or a trial's process runs: `python -m experiments part|trial MODULE NAME ARGS`."""

import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any, TextIO

from .markdown import Failure
from .processes import SKIPPED, SkipError, describe, out_of_time


def run_part(lines: Iterator[str], out: TextIO) -> int:
    # The time limit interrupts the whole process group. This process goes on to write the results.
    signal.signal(signal.SIGINT, lambda *_: out_of_time.set())
    failed = False
    try:
        for line in lines:
            failed |= isinstance(line, Failure)
            print(line, file=out)
    except SkipError as reason:
        print(f"Skipped: {reason}.", file=out)
        return int(failed) or SKIPPED
    except Exception as error:
        traceback.print_exc()
        print(f"\nIt stopped at {describe(error)}", file=out)
        return 1
    return int(failed)


def run_trial(values: Iterator[Any], out: TextIO) -> int:
    """Its last record says how it ended, since a library may crash at exit after a fault."""
    end: dict[str, Any] = {"problem": "", "failed": False}
    try:
        for value in values:
            print(json.dumps({"value": value}), file=out)
    except SkipError as reason:
        end["problem"] = f"skipped: {reason}"
    except Exception as error:
        traceback.print_exc()
        end = {"problem": f"failed: {describe(error)}", "failed": True}
    print(json.dumps(end), file=out)
    return int(end["failed"])


def main(kind: str, module: str, name: str, arguments: str) -> int:
    # Results keep the real stdout to themselves. What libraries print goes to stderr.
    with open(os.dup(1), "w", buffering=1, encoding="utf-8") as out:
        os.dup2(2, 1)
        results = getattr(importlib.import_module(module), name)(*json.loads(arguments))
        return run_part(results, out) if kind == "part" else run_trial(results, out)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
