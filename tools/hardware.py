"""Try gpumagic and its assumptions on this machine's GPU, and write a Markdown report."""

import argparse
import contextlib
import inspect
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple, TextIO

from experiments import (
    accounting,
    commands,
    costs,
    graphs,
    loading,
    machine,
    markdown,
    marks,
    processes,
    samples,
    sticky,
    streams,
    torch_faults,
    two_gpus,
)
from experiments.settings import ROOT, Settings


class Part(NamedTuple):
    """A generator of Markdown, and its time limit. Its docstring introduces it in the report."""

    name: str
    function: processes.Experiment
    seconds: float


# Most important first. The limits add up to more than the budget, since few parts come near theirs.
PARTS = [
    Part("doctor", commands.doctor, 45),
    Part("marks", marks.behind_a_fault, 120),
    Part("follower", marks.on_the_follower, 25),
    Part("sticky", sticky.calls_after_a_fault, 30),
    Part("torch-faults", torch_faults.in_training, 70),
    Part("notebooks", commands.notebooks, 60),
    Part("tests", commands.tests, 90),
    Part("mark-cost", costs.of_marks, 20),
    Part("training-cost", costs.of_training, 70),
    Part("graphs", graphs.survival, 80),
    Part("loading", loading.during_a_spin, 30),
    Part("streams", streams.many_at_once, 40),
    Part("accounting", accounting.of_memory, 15),
    Part("two-gpus", two_gpus.together, 60),
    Part("core-dumps", samples.core_dumps, 60),
    Part("sanitizer", samples.sanitizer, 45),
    Part("asserts", samples.torch_asserts, 35),
    Part("driver-log", samples.driver_log, 15),
    Part("benchmarks", commands.benchmarks, 70),
]
# Leaves time to end the last part within 8 minutes.
BUDGET_SECONDS = 470
ENDINGS = {0: "done", processes.SKIPPED: "skipped"}


def run_part(part: Part, seconds: float, settings: Settings, report: TextIO, log: TextIO) -> str:
    """Runs it in a process group of its own, which writes to the report. Returns how it ended."""
    child = subprocess.Popen(
        processes.command_line("part", part.function),
        env=settings.environment(),
        stdin=subprocess.DEVNULL,
        stdout=report,
        stderr=log,
        start_new_session=True,
    )
    try:
        status = child.wait(seconds)
    except subprocess.TimeoutExpired:
        return "timed out" if seconds == part.seconds else "cut short by the budget"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        # A process that is stuck in the driver outlives even that signal.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(5)
    return ENDINGS.get(status, "failed" if status == 1 else f"failed ({processes.ending(status)})")


def run_parts(parts: list[Part], settings: Settings, deadline: float) -> bool:
    """Writes the report. Returns whether every part was done or skipped."""
    settings.output.mkdir(parents=True, exist_ok=True)
    report_path, log_path = settings.output / "report.md", settings.output / "log.txt"
    report_path.write_text(machine.introduction(settings), encoding="utf-8")
    log_path.write_text("")
    print(f"{machine.headline(settings.machine)}\nWriting {report_path}", flush=True)
    rows = []
    with report_path.open("a", 1, "utf-8") as report, log_path.open("a", 1, "utf-8") as log:
        for part in parts:
            report.write(f"\n## {part.name}\n\n{inspect.getdoc(part.function)}\n\n")
            log.write(f"\n######## {part.name}\n")
            start = time.monotonic()
            seconds = min(part.seconds, deadline - start)
            ending = "not reached"
            if seconds >= min(part.seconds, 1):
                ending = run_part(part, seconds, settings, report, log)
            took = f"{time.monotonic() - start:.0f} s"
            report.write(f"\n**{part.name}: {ending}** ({took})\n")
            print(f"{part.name}: {ending} ({took})", flush=True)
            rows.append((part.name, ending, took))
        summary = [markdown.heading("Part", "Ending", "Time"), *(markdown.row(*r) for r in rows)]
        report.write("\n## Summary\n\n" + "\n".join(summary) + "\n")
    return all(ending in ENDINGS.values() for _, ending, _ in rows)


def main() -> None:
    start = time.monotonic()
    by_name = {part.name: part for part in PARTS}
    folder = ROOT / "build" / time.strftime("hardware-%Y%m%d-%H%M%S")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(by_name)}; default: all")
    add("--output", type=Path, default=folder, help="the report's folder; default: one in build/")
    add("--budget", type=float, default=BUDGET_SECONDS, help="seconds for the whole run")
    add("--quick", action="store_true", help="try only a few cases of each part")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in by_name]:
        parser.error(f"no part {', '.join(unknown)}. Choose from {', '.join(by_name)}.")
    try:
        settings = Settings(machine.look(), options.output.resolve(), options.quick)
    except machine.UnfitError as reason:
        sys.exit(f"{reason} Nothing was run.")
    # The running part is in another process group, so this process must live to end it.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    parts = [by_name[name] for name in options.parts] or PARTS
    sys.exit(0 if run_parts(parts, settings, start + options.budget) else 1)


if __name__ == "__main__":
    main()
