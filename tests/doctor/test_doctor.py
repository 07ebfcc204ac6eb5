"""The doctor, on healthy and broken machines and installs."""

import os
import re
import signal
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path

import pytest

from children import run_python

STARTUP = """
import os, sys, stand_in
from stand_in import driver_devices
stand_in.install(int(os.environ["STAND_IN_GPUS"]))
machine, in_child = stand_in.machine, "doctor.steps" in " ".join(sys.orig_argv)
"""
HANG = """
if in_child:
    import time
    def hang(*args):
        with open(os.environ["PID_FILE"], "w") as file:
            file.write(str(os.getpid()))
        time.sleep(100)
    machine.launch = hang
"""
DRIVER_12_4 = "driver_devices.CUDA_VERSION = 12040"
NUMBA = {"numba-cuda": "0.30.4"}
FURTHER_FAULTS = {"default stream": 700, "assert": 710, "trap": 719}
needs_bindings = pytest.mark.gpus(4)


@pytest.fixture
def setup(machine, child_env, tmp_path):
    """An environment whose only distributions are `installed`. `change` alters the driver."""

    def make(installed=NUMBA, change="", gpus=4, **env):
        for name, release in installed.items():
            folder = tmp_path / f"{name.replace('-', '_')}-{release}.dist-info"
            folder.mkdir(exist_ok=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
        only_these = (
            "import importlib.metadata as m\n"
            "found = m.Distribution.discover\n"
            f"m.Distribution.discover = lambda **k: found(**k, path=[{str(tmp_path)!r}])\n"
        )
        (tmp_path / "sitecustomize.py").write_text(f"{STARTUP}{only_these}{change}")
        (tmp_path / "include").mkdir(exist_ok=True)
        (tmp_path / "include" / "cuda.h").write_text("#define CUDA_VERSION 12000\n")
        made = child_env(gpus, CUDA_PATH=str(tmp_path), PID_FILE=str(tmp_path / "pid"), **env)
        made["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{made['PYTHONPATH']}"
        return made

    return make


def doctor(env, *flags):
    command = [sys.executable, "-m", "gpumagic", "doctor", *flags]
    child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)
    assert "Traceback" not in child.stderr, child.stderr
    return child.returncode, " ".join(child.stdout.split())


@needs_bindings
def test_a_healthy_machine_passes_without_starting_cuda_or_importing_a_library(setup):
    program = """
        import sys, stand_in, gpumagic.doctor
        assert gpumagic.doctor.run(False)
        assert not stand_in.machine.initialized
        assert not {"cupy", "torch", "numba", "jax", "numpy"} & set(sys.modules)
    """
    installed = {"cupy-cuda12x": "14.0.0", "cuda-bindings": "12.9.1", "numba-cuda": "0.30.4"}
    installed |= {"jax": "0.9.0", "jax-cuda12-plugin": "0.9.0", "nvidia-cuda-nvrtc-cu12": "12.9.86"}
    text = run_python(program, setup(installed)).stdout
    for release in ("14.0.0", "12.9.1", "0.30.4", "0.9.0"):
        assert f"{release}, CUDA 12" in text
    assert "12.9.86" in text and "No problems found." in text


def test_without_a_driver_it_gives_the_fix_and_tries_nothing(setup):
    if Path("/proc/driver/nvidia").exists():
        pytest.skip("a real driver cannot be removed")
    status, text = doctor(setup(gpus=0), "--check")
    assert status == 1
    assert "no NVIDIA driver" in text and "export GPUMAGIC_FALLBACK=cpu" in text
    assert "the check could not be tried: CUDA sees no GPU" in text


BINDINGS_12 = 'pip install "cuda-bindings==12.*,>=12.9.1"'
NO_BINDINGS = "sys.modules['cuda.bindings'] = None"
BROKEN = {
    "two CuPy builds": (
        {"cupy-cuda12x": "14.0.0", "cupy-cuda13x": "14.0.0", "cuda-bindings": "13.0.1"},
        "",
        'pip uninstall -y cupy-cuda12x cupy-cuda13x pip install "cupy-cuda13x[ctk]"',
    ),
    "CuPy of a newer major": ({"cupy-cuda13x": "14.0.0"}, DRIVER_12_4, '"cupy-cuda12x[ctk]"'),
    "NVRTC of a newer major": ({"nvidia-cuda-nvrtc": "13.0.88"}, DRIVER_12_4, "nvrtc-cu12"),
    "JAX of a newer major": ({"jax-cuda13-plugin": "0.9.0"}, DRIVER_12_4, '"jax[cuda12]"'),
    "bindings too new": ({"cuda-bindings": "13.0.1"}, DRIVER_12_4, BINDINGS_12),
    "bindings too old": ({"cuda-bindings": "12.9.0"} | NUMBA, DRIVER_12_4, BINDINGS_12),
    "bindings unlike CuPy": (
        {"cuda-bindings": "13.0.1", "cupy-cuda12x": "14.0.0"},
        "",
        BINDINGS_12,
    ),
    "no bindings": ({}, NO_BINDINGS, "cuda-bindings is missing"),
    "old pynvml": ({"pynvml": "11.5.0"}, "", "pip uninstall -y pynvml"),
    "old driver": ({}, "driver_devices.CUDA_VERSION = 11080", "driver 525 or later"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_install_gets_its_fix(setup, case):
    installed, change, fix = BROKEN[case]
    status, text = doctor(setup(installed, change))
    assert status == 1 and fix in text


@pytest.mark.parametrize(
    ("change", "major"),
    [("", 13), (DRIVER_12_4, 12), ("stand_in.libnvml.CAPABILITY = 7, 0", 12)],
    ids=["CUDA 13", "CUDA 12", "a card that CUDA 13 has dropped"],
)
def test_a_bare_install_is_told_all_that_it_lacks(setup, change, major):
    status, text = doctor(setup({}, f"{NO_BINDINGS}\nsys.modules['torch'] = None\n{change}"))
    assert status == 1 and "2 problems found" in text
    assert f'pip install "cuda-bindings=={major}.*' in text
    assert "no array library" in text and f'pip install "cupy-cuda{major}x[ctk]"' in text


def add_pytorch(folder, cuda):
    (folder / "torch").mkdir()
    (folder / "torch" / "__init__.py").write_text("raise SystemExit(7)")
    (folder / "torch" / "version.py").write_text(f"cuda: str | None = {cuda!r}")


@needs_bindings
@pytest.mark.parametrize(
    ("cuda", "status", "said"),
    [("13.0", 0, "note: CuPy is not installed"), (None, 1, "problem: no array library")],
)
def test_pytorch_is_enough_if_it_is_built_for_cuda(setup, tmp_path, cuda, status, said):
    add_pytorch(tmp_path, cuda)
    got, text = doctor(setup({"torch": "2.13.0", "jax": "0.9.0", "cuda-bindings": "13.0.1"}))
    assert got == status and said in text


@needs_bindings
def test_an_image_full_of_cuda_13_builds_needs_nothing(setup, tmp_path):
    add_pytorch(tmp_path, "13.0")
    installed = {"torch": "2.13.0", "cupy-cuda13x": "14.0.0", "cuda-bindings": "13.0.1"} | NUMBA
    installed |= {"jax": "0.9.0", "jax-cuda13-plugin": "0.9.0", "nvidia-cuda-nvrtc": "13.0.88"}
    status, text = doctor(setup(installed))
    assert status == 0 and "pip install" not in text


@needs_bindings
@pytest.mark.parametrize(("release", "notices"), [("12.9.0", 1), ("12.9.1", 0)])
def test_old_bindings_still_work_and_get_one_notice(setup, release, notices):
    program = """
        import gpumagic
        for _ in range(2):
            with gpumagic.device(0, stream="s"):
                print(gpumagic.current_device())
    """
    child = run_python(program, setup({"cuda-bindings": release}, DRIVER_12_4))
    assert child.stdout.split() == ["cuda:0"] * 2
    assert len(child.stderr.splitlines()) == child.stderr.count(BINDINGS_12) == notices


@needs_bindings
def test_a_newer_minor_version_and_the_forwarding_pynvml_are_only_notes(setup):
    installed = {"nvidia-cuda-nvrtc-cu12": "12.9.86", "pynvml": "13.0.1"}
    status, text = doctor(setup(installed | NUMBA, DRIVER_12_4))
    assert status == 0
    assert "CUDA 12.4: NVRTC 12.9. Minor-version" in text and "note: pynvml" in text


def test_pytorch_of_a_newer_major_is_found_without_importing_it(setup, tmp_path):
    add_pytorch(tmp_path, "13.0")
    status, text = doctor(setup({"torch": "2.13.0"}, DRIVER_12_4))
    assert status == 1 and "PyTorch 2.13.0, CUDA 13.0" in text and '"torch<2.11"' in text


def test_cupy_13_is_told_where_the_wheel_keeps_nvrtc(setup, tmp_path):
    from gpumagic.doctor.toolkit import loader_finds_nvrtc

    if loader_finds_nvrtc(12):
        pytest.skip("this system has NVRTC 12 on its library path")
    env = setup({"cupy-cuda12x": "13.6.0", "nvidia-cuda-nvrtc-cu12": "12.9.86"})
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libnvrtc.so.12").touch()
    record = tmp_path / "nvidia_cuda_nvrtc_cu12-12.9.86.dist-info" / "RECORD"
    record.write_text("lib/libnvrtc.so.12,,\n")
    status, text = doctor(env)
    assert status == 1 and f"export LD_LIBRARY_PATH={tmp_path / 'lib'}" in text


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("CUDA_LAUNCH_BLOCKING", "1", "unset CUDA_LAUNCH_BLOCKING"),
        ("CUDA_VISIBLE_DEVICES", "", "hides every GPU"),
        ("CUDA_VISIBLE_DEVICES", "1,1", "names one twice"),
        ("CUDA_VISIBLE_DEVICES", "0,2,-1,1", "export CUDA_VISIBLE_DEVICES=0,2 "),
        ("CUDA_VISIBLE_DEVICES", "0;ls,9", "unset CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_harmful_setting_gets_its_fix(setup, name, value, expected):
    status, text = doctor(setup(**{name: value}))
    assert status == 1 and expected in text


@needs_bindings
def test_harmless_settings_pass(setup):
    assert doctor(setup(CUDA_LAUNCH_BLOCKING="0", CUDA_VISIBLE_DEVICES="3,1,"))[0] == 0


@pytest.mark.gpus(1)
def test_every_step_of_the_check_passes(child_env, surfacing):
    _, text = doctor(child_env(early=surfacing == "early"), "--check")
    for step in ("start", "guards", "overlap", "fault", "marks", "report"):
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
        import os, stand_in, gpumagic
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext gpumagic")
        shell.run_cell("%device 3")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # too late for this process, not for a child
        shell.run_cell("from gpumagic import doctor; assert doctor.run(True)").raise_error()
        gpumagic.synchronize()
        assert stand_in.machine.contexts == [3] and gpumagic.last_error() is None
    """
    run_python(program, setup(change=RECORD_CONTEXTS, IPYTHONDIR=str(tmp_path)))
    assert (tmp_path / "pid").read_text() == "[3]"


WRITES_AT_ONCE = """
import ctypes
def fill(target, pattern, *args, **kwargs):
    ctypes.memmove(target, pattern, 4)
machine.memory.fill = fill
"""
NEVER_FAULTS = "machine._fault_of = lambda kernel: 0"
SERIAL = """
submit = machine.launch
def launch(*args):
    submit(*args)
    machine.scheduler.synchronize_device(machine.devices.current())
machine.launch = launch
"""
FULL = """
def refuse(device):
    raise stand_in.status.Refusal(2)
machine.retain_context = refuse
"""
LATE_CRASH = """
launch_safely = machine.launch
machine.launch = lambda name, *a: os._exit(9) if name == {!r} else launch_safely(name, *a)
"""
TRAP_IS_715 = """
launch_as_named = machine.launch
machine.launch = lambda name, *args: launch_as_named(name.replace("719", "715"), *args)
"""
NO_ASSERTS = """
launch_as_named = machine.launch
machine.launch = lambda name, *args: launch_as_named(name.replace("fault_710", "fine"), *args)
"""
FOLLOWER_RUNS_AHEAD = """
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
        FOLLOWER_RUNS_AHEAD,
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
    status, text = doctor(setup(STAND_IN_QUIRKS="marks_after_assert"), "--check")
    assert status == 0
    assert "assert limited: marks do not stop at an assert on this driver" in text
    assert "default stream ok:" in text and "trap ok:" in text
