"""`doctor --check`, which tries faults in child processes."""

import os
import re
import signal
import subprocess
import sys
import time
from importlib import resources

import pytest

from children import run_python
from doctors import doctor

HANG = """
if in_child:
    import time
    def hang(*args):
        with open(os.environ["PID_FILE"], "w") as file:
            file.write(str(os.getpid()))
        time.sleep(100)
    machine.launch = hang
"""
FURTHER_FAULTS = {"default stream": 700, "assert": 710, "trap": 719}
needs_bindings = pytest.mark.gpus(4)


@pytest.mark.gpus(1)
def test_every_step_of_the_check_passes(child_env, surfacing):
    _, text = doctor(child_env(early=surfacing == "early"), "--check")
    for step in ("start", "guards", "overlap", "inside", "fault", "marks", "report"):
        assert f"{step} ok:" in text
    for step, code in FURTHER_FAULTS.items():
        # Marks that go on after an assert are the driver's right, and the report allows for it.
        limited = step == "assert" and "assert limited:" in text
        assert limited or re.search(f"{step} ok: [^:]* of three, fault_{code}", text), text


RECORD_CONTEXTS = """
import atexit
def record():
    with open(os.environ["PID_FILE"], "w") as file:
        file.write(repr([i for i, gpu in enumerate(machine.gpus) if gpu.has_context]))
if in_child:
    atexit.register(record)
"""


@needs_bindings
def test_the_check_touches_only_the_gpu_that_was_asked_for(setup, tmp_path):
    assert doctor(setup(change=RECORD_CONTEXTS), "--check", "--device", "2")[0] == 0
    assert (tmp_path / "pid").read_text() == "[2]"


@needs_bindings
def test_in_a_notebook_the_check_follows_the_held_device(setup, tmp_path):
    program = """
        import os, testbed, gpumagic
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext gpumagic")
        shell.run_cell("%device 3")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # too late for this process, not for a child
        shell.run_cell("from gpumagic import doctor; assert doctor.run(True)").raise_error()
        gpumagic.synchronize()
        assert testbed.machine.contexts == [3] and gpumagic.last_error() is None
    """
    run_python(program, setup(change=RECORD_CONTEXTS, IPYTHONDIR=str(tmp_path)))
    assert (tmp_path / "pid").read_text() == "[3]"


WRITES_AT_ONCE = """
import ctypes
def fill(target, pattern, *args, **kwargs):
    ctypes.memmove(target, pattern, 4)
machine.memory.fill = fill
"""
NEVER_FAULTS = "machine.timeline.fail = lambda device, code: None"
SERIAL = """
submit = machine.launch
def launch(*args):
    submit(*args)
    machine.scheduler.synchronize_device(machine.devices.current())
machine.launch = launch
"""
FULL = """
def refuse(device):
    raise testbed.status.Refusal(2)
machine.retain_context = refuse
"""
LATE_CRASH = """
launch_safely = machine.launch
machine.launch = lambda name, *a: os._exit(9) if name == {!r} else launch_safely(name, *a)
"""
TRAP_IS_715 = """
fail = machine.timeline.fail
machine.timeline.fail = lambda device, code: fail(device, 715 if code == 719 else code)
"""
NO_ASSERTS = """
fail = machine.timeline.fail
machine.timeline.fail = lambda device, code: code == 710 or fail(device, code)
"""
PROXY_STREAM_RUNS_AHEAD = """
ahead_of = machine.scheduler._ahead_of
def only_its_own(stream):
    return [step for step in ahead_of(stream) if step is machine.scheduler._busy.get(stream)]
machine.scheduler._ahead_of = only_its_own
machine.early = True
"""
CRASHES = "machine.launch = lambda *args: os._exit(9)"


DRIVERS = {
    "no marks": (
        "machine.can_write_values = False",
        0,
        ["marks not tried:", "fault_700, with --step", "fault_710, with --step"],
    ),
    "late marks arrive": (
        WRITES_AT_ONCE,
        1,
        ["marks FAILED: a mark from behind", "report FAILED", "trap FAILED"],
    ),
    "marks are lost": (
        "machine.memory.fill = lambda *a, **k: None",
        1,
        ["marks FAILED: a mark from before", "assert FAILED"],
    ),
    "no fault": (NEVER_FAULTS, 1, ["fault FAILED", "marks not tried", "trap not tried"]),
    "crash": (CRASHES, 1, ["guards FAILED: the child ended with status 9", "overlap not tried"]),
    "serial, then a crash": (
        SERIAL + LATE_CRASH.format("fault_700"),
        1,
        ["overlap FAILED", "fault FAILED: the child ended with status 9"],
    ),
    "full": (FULL, 1, ["start FAILED: out of", "guards not tried", "assert not tried"]),
    "crash at the assert": (
        LATE_CRASH.format("fault_710"),
        1,
        ["assert FAILED: the child ended with status 9", "trap ok"],
    ),
    "no asserts": (NO_ASSERTS, 1, ["assert FAILED: a deliberate failed assert raised no error"]),
    "another code for a trap": (TRAP_IS_715, 0, ["trap ok: a deliberate trap raised error 715"]),
    "marks ignore the default stream": (
        PROXY_STREAM_RUNS_AHEAD,
        1,
        ["marks ok", "default stream FAILED", "assert ok"],
    ),
}


@needs_bindings
@pytest.mark.parametrize("case", DRIVERS)
def test_the_check_says_what_a_driver_lacks(setup, case):
    change, status, expected = DRIVERS[case]
    got, text = doctor(setup(change=change), "--check")
    assert got == status and all(words in text for words in expected), text


@needs_bindings
def test_no_fault_is_caused_under_mps(setup, tmp_path):
    (tmp_path / "control").touch()
    status, text = doctor(setup(CUDA_MPS_PIPE_DIRECTORY=str(tmp_path)), "--check")
    assert status == 0
    assert all(f"{step} not tried: under MPS" in text for step in ("fault", *FURTHER_FAULTS))


@needs_bindings
def test_a_wrong_device_is_refused(setup):
    status, text = doctor(setup(), "--check", "--device", "7")
    assert status == 1 and "there is no cuda:7" in text
    assert doctor(setup(), "--device", "1")[0] == doctor(setup(), "--check", "--device=x")[0] == 2


@needs_bindings
def test_a_child_that_hangs_is_killed(setup, tmp_path):
    program = """
        from gpumagic import doctor
        doctor.trial.TIMEOUT_SECONDS = 5
        assert not doctor.run(True)
    """
    assert "FAILED: no answer within 5 s" in run_python(program, setup(change=HANG)).stdout
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@needs_bindings
def test_an_interrupt_kills_the_child(setup, tmp_path):
    command = [sys.executable, "-m", "gpumagic", "doctor", "--check"]
    interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    pid = tmp_path / "pid"
    with subprocess.Popen(command, env=setup(change=HANG + interruptible)) as parent:
        while parent.poll() is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.05)
        parent.send_signal(signal.SIGINT)
    assert parent.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


@pytest.mark.parametrize("gpu", ["sm_50", "sm_75", "sm_90", "sm_120"])
def test_the_kernels_assemble(tmp_path, gpu):
    source = resources.files("gpumagic.doctor") / "kernels.ptx"
    wheel = pytest.importorskip("nvidia.cuda_nvcc")
    ptxas = resources.files(wheel) / "bin" / "ptxas"
    subprocess.run([str(ptxas), f"-arch={gpu}", str(source), "-o", tmp_path / "out"], check=True)
    built = (tmp_path / "out").read_bytes()
    assert all(name in built for name in (b"fault_700", b"fault_710", b"fault_719"))


@needs_bindings
def test_marks_that_go_on_after_an_assert_are_a_limit_and_no_failure(setup):
    status, text = doctor(setup(SIMULATOR_QUIRKS="marks_after_assert"), "--check")
    assert status == 0
    assert "assert limited: marks do not stop at an assert on this driver" in text
    assert "default stream ok:" in text and "trap ok:" in text
