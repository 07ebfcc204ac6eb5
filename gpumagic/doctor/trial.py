"""The check's child processes. Each fault ends CUDA in one of them."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

from ..backends.cuda import inventory, packages
from ..core.device import DeviceType
from ..core.errors import Error
from ..runtime.devices import current_device
from .findings import Section, say, show_row
from .verdicts import FAILED, FURTHER_FAULTS, LIMITED, NOT_TRIED, PASSED, PREFIX, STEPS, Result

TIMEOUT_SECONDS = 60.0

_PROGRAM = (
    "import json, sys; sys.path[:] = sys.argv[2:]; "
    "from gpumagic.doctor.steps import main; main(*json.loads(sys.argv[1]))"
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
    "inside": "do not rely on --check inside kernels, and report this output.",
    "fault": "run it without a debugger or sanitizer. If it fails again, report this output.",
    "overlap": "look for a profiler, a debugger or CUDA_DEVICE_MAX_CONNECTIONS=1, and try again.",
}
_USE_STEP = "find faults with %%device --step, which needs no marks, and report this output."
_AFTER_A_FAILURE = NOT_TRIED, "an earlier step failed"


def attempt(device: int | None) -> Section:
    """Runs the check on one GPU, and returns its findings."""
    # It prints its own rows, since its title should show during the wait.
    section = Section("Check")
    try:
        ordinal = _choose(device)
    except Error as error:
        section.problem(f"the check could not be tried: {error}", "")
        return section
    say(f"Check on cuda:{ordinal}, in child processes")
    untried = []
    for step, (verdict, text) in _results(ordinal):
        show_row(step, f"{verdict}: {text}")
        if verdict == FAILED:
            section.problem(f'the step "{step}" failed: {text}', _ADVICE.get(step, _USE_STEP))
        elif verdict == LIMITED:
            section.note(f"{text}.", "use %%device --step for asserts.")
        elif verdict == NOT_TRIED:
            untried.append(step)
    if untried:
        section.note(f"not tried, and so not known to work here: {', '.join(untried)}.")
    return section


def _results(ordinal: int) -> Iterator[tuple[str, Result]]:
    """Runs the steps and the further faults, and yields each one's name and result."""
    # One child at a time: a GPU in exclusive mode takes no second process.
    first = _run_child(ordinal, STEPS)
    yield from first.items()
    for step in FURTHER_FAULTS:
        if first["fault"][0] == PASSED:
            yield step, _further_fault(ordinal, step)
        else:
            yield step, first["fault"] if first["fault"][0] == NOT_TRIED else _AFTER_A_FAILURE


def _further_fault(ordinal: int, step: str) -> Result:
    verdict, text = _run_child(ordinal, [step], step)[step]
    if verdict != LIMITED:
        return verdict, text
    # The advice will be --step, so that is tried too.
    stepped, reason = _run_child(ordinal, [step], step, True)[step]
    if stepped == PASSED:
        return LIMITED, f"{text}, but --step names the right launch"
    return FAILED, f"{text}, and --step failed too: {reason}"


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


def _run_child(ordinal: int, steps: Sequence[str], *arguments: object) -> dict[str, Result]:
    """A result for each of `steps`. If the child dies or hangs, the step that it was at fails."""
    env = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    for gpu in inventory.gpus():
        # The variable may have changed since CUDA started here, but a UUID stays the same GPU.
        if gpu.ordinal == ordinal and gpu.card and gpu.uuid:
            env["CUDA_VISIBLE_DEVICES"], ordinal = gpu.uuid, 0
            break
    child = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, json.dumps([ordinal, *arguments]), *map(str, sys.path)],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    finished = False
    try:
        output, errors = child.communicate(timeout=TIMEOUT_SECONDS)
        finished = child.returncode == 0
        last = errors.decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"the child ended with status {child.returncode}" + (f": {last}" if last else "")
    except subprocess.TimeoutExpired as late:
        output, ending = late.stdout or b"", f"no answer within {TIMEOUT_SECONDS:g} s"
    finally:
        _end(child)
    lines = output.decode(errors="replace").splitlines()
    answers = [json.loads(line.removeprefix(PREFIX)) for line in lines if line.startswith(PREFIX)]
    results = {step: (verdict, text) for step, verdict, text in answers}
    gave_up = finished and bool(answers) and answers[-1][1] == FAILED
    for step in steps:
        if step not in results:
            results[step], gave_up = _AFTER_A_FAILURE if gave_up else (FAILED, ending), True
    return results


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    for pipe in filter(None, (child.stdout, child.stderr)):
        pipe.close()
    try:
        child.wait(timeout=5)
    except subprocess.TimeoutExpired:
        say(f"Process {child.pid} was killed, but is stuck in the driver.")
