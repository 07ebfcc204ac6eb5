"""Runs the check's steps in a child process, since the last of them ends CUDA there."""

from __future__ import annotations

import json
import os
import subprocess
import sys

from ..backends import inventory, packages
from ..core.device import DeviceType
from ..core.errors import Error
from ..runtime.devices import current_device
from .report import Section, say, show_row

TIMEOUT_SECONDS = 60.0
STEPS = ("start", "guards", "overlap", "fault", "marks", "report")
PASSED, FAILED, NOT_TRIED = "ok", "FAILED", "not tried"
PREFIX = "gpumagic-step "

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from gpumagic.doctor.steps import main; main(int(sys.argv[1]))"
)
# These would serialize the launches, or make the fault dump core or wait for a debugger.
_DROPPED = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION",
    "CUDA_DEVICE_WAITS_ON_EXCEPTION",
    "GPUMAGIC_FALLBACK",
)
_ADVICE = {
    "start": "see whether the GPU is full, or reserved by another process, with nvidia-smi.",
    "guards": "report this output to gpumagic's maintainers.",
    "fault": "run it without a debugger or sanitizer. If it fails again, report this output.",
    "overlap": "look for a profiler, a debugger or CUDA_DEVICE_MAX_CONNECTIONS=1, and try again.",
}
_USE_STEP = "find faults with %%device --step, which needs no marks, and report this output."


def attempt(device: int | None) -> Section:
    """Prints its own rows, since its title should show during the wait."""
    section = Section("Check")
    try:
        ordinal = _choose(device)
    except Error as error:
        section.problem(f"the check could not be tried: {error}", "")
        return section
    say(f"Check on cuda:{ordinal}, in a child process")
    results, ending = _run_child(ordinal)
    stopped = False
    for step in STEPS:
        missing = (NOT_TRIED, "an earlier step failed") if stopped else (FAILED, ending)
        verdict, text = results.get(step, missing)
        show_row(step, f"{verdict}: {text}")
        if verdict == FAILED:
            stopped = True
            section.problem(f'the step "{step}" failed: {text}', _ADVICE.get(step, _USE_STEP))
    if untried := [step for step in STEPS if results.get(step, ("",))[0] == NOT_TRIED]:
        section.note(f"not tried, and so not known to work here: {', '.join(untried)}.")
    return section


def _choose(device: int | None) -> int:
    if not inventory.count():
        raise Error("CUDA sees no GPU.")
    if not packages.has_bindings():
        raise Error("it needs cuda-bindings.")
    if device is None:
        current = current_device()
        if current.type is not DeviceType.CUDA:
            raise Error(f"the current device is {current}. Choose a GPU with %device first.")
        device = current.ordinal
    if not 0 <= device < inventory.count():
        raise Error(f"there is no cuda:{device}. Choose from {inventory.listing()}.")
    return device


def _run_child(ordinal: int) -> tuple[dict[str, tuple[str, str]], str]:
    """Each finished step's verdict and text, and how the child ended."""
    env = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    for gpu in inventory.gpus():
        # The variable may have changed since CUDA started here, but a UUID stays the same GPU.
        if gpu.ordinal == ordinal and gpu.card and gpu.uuid:
            env["CUDA_VISIBLE_DEVICES"], ordinal = gpu.uuid, 0
            break
    child = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, str(ordinal), *map(str, sys.path)],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        output, errors = child.communicate(timeout=TIMEOUT_SECONDS)
        last = errors.decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"the child ended with status {child.returncode}" + (f": {last}" if last else "")
    except subprocess.TimeoutExpired as late:
        output, ending = late.stdout or b"", f"no answer within {TIMEOUT_SECONDS:g} s"
    finally:
        _end(child)
    lines = output.decode(errors="replace").splitlines()
    answers = [json.loads(line.removeprefix(PREFIX)) for line in lines if line.startswith(PREFIX)]
    return {step: (verdict, text) for step, verdict, text in answers}, ending


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    for pipe in filter(None, (child.stdout, child.stderr)):
        pipe.close()
    try:
        child.wait(timeout=5)
    except subprocess.TimeoutExpired:
        say(f"Process {child.pid} was killed, but is stuck in the driver.")
