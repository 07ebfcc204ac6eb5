"""Try gpumagic and its assumptions on this machine's GPU, and write a Markdown report."""

import argparse
import contextlib
import inspect
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple, TextIO

from experiments import (
    accounting,
    archive,
    commands,
    costs,
    graphs,
    index_rules,
    inside,
    kept_indices,
    loading,
    machine,
    markdown,
    marks,
    processes,
    reset,
    samples,
    sticky,
    streams,
    torch_faults,
    two_gpus,
    wheels,
)
from experiments.settings import ROOT, Settings


class Part(NamedTuple):
    """A generator of Markdown, and its time limit. Its docstring introduces it in the report."""

    name: str
    function: processes.Experiment
    seconds: float


# Most important first. Each run's limits add up to less than the budget.
RUNS = {
    "first": [
        Part("doctor", commands.doctor, 40),
        Part("marks", marks.behind_a_fault, 105),
        Part("proxy-stream", marks.on_the_proxy_stream, 15),
        Part("sticky", sticky.calls_after_a_fault, 25),
        Part("torch-faults", torch_faults.in_training, 70),
        Part("mark-cost", costs.of_marks, 15),
        Part("training-cost", costs.of_training, 100),
        Part("kept-indices", kept_indices.of_copies, 25),
        Part("tests", commands.tests, 145),
    ],
    "second": [
        Part("graphs", graphs.survival, 45),
        Part("loading", loading.during_a_spin, 25),
        Part("streams", streams.many_at_once, 30),
        Part("two-gpus", two_gpus.together, 40),
        Part("inside", inside.of_copies, 100),
        Part("extensions", commands.extensions, 40),
        Part("index-rules", index_rules.at_their_edges, 45),
        Part("reset", reset.survivors, 30),
        Part("asserts", samples.torch_asserts, 25),
        Part("driver-log", samples.driver_log, 10),
        Part("sanitizer", samples.sanitizer, 30),
        Part("core-dumps", samples.core_dumps, 35),
        Part("accounting", accounting.of_memory, 10),
        Part("notebooks", commands.notebooks, 40),
        Part("benchmarks", commands.benchmarks, 45),
    ],
}
# Leaves time to end the last part and pack the samples within 10 minutes.
BUDGET_SECONDS = 570
GRACE_SECONDS = 5
REPORT, LOG, SAMPLES = "report.md", "log.txt", "samples.tar.gz"
ENDINGS = {0: "done", processes.SKIPPED: "skipped"}


def allowance(part: Part, later: list[Part], left: float) -> float:
    """Returns the seconds that a part may take, of those that are left.

    It may run over its limit by as much again, out of the time that no later part needs.
    """
    spare = left - part.seconds - sum(each.seconds for each in later)
    return min(left, part.seconds + min(max(spare, 0), part.seconds))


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
        # At an interrupt, pytest prints what it has, and the part writes every result so far.
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGINT)
            child.wait(GRACE_SECONDS)
        return "timed out" if seconds >= part.seconds else "cut short by the budget"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        # A process that is stuck in the driver outlives even that signal.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(5)
    return ENDINGS.get(status, "failed" if status == 1 else f"failed ({processes.ending(status)})")


def run_parts(parts: list[Part], settings: Settings, output: Path, deadline: float) -> bool:
    """Adds the parts to the report. Returns whether every one was done or skipped."""
    report_path, log_path = output / REPORT, output / LOG
    rows = []
    with report_path.open("a", 1, "utf-8") as report, log_path.open("a", 1, "utf-8") as log:
        for number, part in enumerate(parts):
            report.write(f"\n## {part.name}\n\n{inspect.getdoc(part.function)}\n\n")
            log.write(f"\n######## {part.name}\n")
            start = time.monotonic()
            seconds = allowance(part, parts[number + 1 :], deadline - start)
            ending = "not reached"
            if seconds >= min(part.seconds, 1):
                ending = run_part(part, seconds, settings, report, log)
                # In case this process is killed outright.
                archive.pack(settings.samples, output / SAMPLES)
            took = f"{time.monotonic() - start:.0f} s"
            report.write(f"\n**{part.name}: {ending}** ({took})\n")
            print(f"{part.name}: {ending} ({took})", flush=True)
            rows.append((part.name, ending, took))
        summary = [markdown.heading("Part", "Ending", "Time"), *(markdown.row(*r) for r in rows)]
        report.write("\n## Summary\n\n" + "\n".join(summary) + "\n")
    return all(ending in ENDINGS.values() for _, ending, _ in rows)


def visit(
    parts: list[Part], settings: Settings, output: Path, folder: Path, deadline: float
) -> bool:
    """Writes the three files, with the wheels in `folder`. Returns whether the run went well."""
    output.mkdir(parents=True, exist_ok=True)
    unpacked = wheels.unpack(folder, settings.packages)
    (output / REPORT).write_text(machine.introduction(settings, unpacked), encoding="utf-8")
    (output / LOG).write_text("")
    print(f"{machine.headline(settings.machine)}\nWriting {output / REPORT}", flush=True)
    try:
        return run_parts(parts, settings, output, deadline)
    finally:
        if left_out := archive.pack(settings.samples, output / SAMPLES):
            with (output / REPORT).open("a", encoding="utf-8") as report:
                report.write(f"\nToo large for {SAMPLES}: {', '.join(left_out)}\n")


def main() -> None:
    start = time.monotonic()
    by_name = RUNS | {part.name: [part] for parts in RUNS.values() for part in parts}
    folder, choices = ROOT / "build" / time.strftime("hardware-%Y%m%d-%H%M%S"), ", ".join(by_name)
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=["first"], help=f"{choices}; default: first")
    add("--output", type=Path, default=folder, help="the report's folder; default: one in build/")
    add("--wheels", type=Path, help="wheels of what this Python lacks; default: build/wheels")
    add("--budget", type=float, default=BUDGET_SECONDS, help="seconds for the whole run")
    add("--quick", action="store_true", help="try only a few cases of each part")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in by_name]:
        parser.error(f"no part {', '.join(unknown)}. Choose from {choices}.")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"no wheel is in {options.wheels}. `make hardware-wheels` downloads them.")
    try:
        found = machine.look()
    except machine.UnfitError as reason:
        sys.exit(f"{reason} Nothing was run.")
    # The running part is in another process group, so this process must live to end it.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    parts = [part for name in options.parts for part in by_name[name]]
    with tempfile.TemporaryDirectory(prefix="gpumagic-", ignore_cleanup_errors=True) as scratch:
        settings = Settings(found, Path(scratch), options.quick)
        carried = options.wheels or ROOT / "build" / "wheels"
        went_well = visit(parts, settings, options.output, carried, start + options.budget)
    sys.exit(0 if went_well else 1)


if __name__ == "__main__":
    main()
