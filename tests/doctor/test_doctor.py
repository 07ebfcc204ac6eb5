"""The doctor, on healthy and broken machines and installs."""

import re
from pathlib import Path

import pytest

from children import run_python
from doctors import NUMBA, doctor

DRIVER_12_4 = "driver_devices.CUDA_VERSION = 12040"
needs_bindings = pytest.mark.gpus(4)


@needs_bindings
def test_a_healthy_machine_passes_without_starting_cuda_or_importing_a_library(setup):
    program = """
        import sys, testbed, gpumagic.doctor
        assert gpumagic.doctor.run(False)
        assert not testbed.machine.initialized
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
    [("", 13), (DRIVER_12_4, 12), ("testbed.libnvml.CAPABILITY = 7, 0", 12)],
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


@needs_bindings
@pytest.mark.parametrize(
    ("built", "fits"),
    [("sm_70 sm_86", False), ("sm_100 compute_100", False), ("sm_90", True), ("compute_80", True)],
)
def test_a_pytorch_without_code_for_the_gpu_is_found(setup, tmp_path, built, fits):
    add_pytorch(tmp_path, "13.0")
    flags = f"class _C:\n    _cuda_getArchFlags = lambda: {built!r}"
    (tmp_path / "torch" / "__init__.py").write_text(flags)
    status, text = doctor(setup({"torch": "2.13.0", "cuda-bindings": "13.0.1"}))
    assert (status == 0, "Simulated GPU is sm_90" not in text) == (fits, fits)


def test_a_rocm_pytorch_is_not_sent_for_nvidias_driver(setup, tmp_path):
    if Path("/proc/driver/nvidia").exists():
        pytest.skip("a real driver cannot be removed")
    add_pytorch(tmp_path, None)
    (tmp_path / "torch" / "version.py").write_text("cuda = None\nhip: str | None = '6.4.43484'")
    _, text = doctor(setup({"torch": "2.13.0+rocm6.4"}, gpus=0))
    assert "does not support AMD GPUs" in text and "ROCm 6.4" in text
    assert not re.search("NVIDIA driver|nvidia-smi|install it|pip install", text)


def cpu_torch(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("")
    (tmp_path / "torch" / "version.py").write_text("cuda = None\nhip = None")


@pytest.mark.parametrize(("change", "torch"), [("", "torch"), (DRIVER_12_4, '"torch<2.11"')])
def test_a_pytorch_for_the_cpu_beside_a_gpu_is_a_problem(setup, tmp_path, change, torch):
    cpu_torch(tmp_path)
    status, text = doctor(setup(NUMBA | {"torch": "2.13.0", "torchvision": "0.28.0"}, change))
    assert status == 1 and "PyTorch 2.13.0 is built without CUDA" in text
    assert f"pip uninstall -y torch torchvision pip install {torch} torchvision" in text


def test_pytorchs_own_complaint_gets_the_same_fix(setup, tmp_path):
    cpu_torch(tmp_path)
    program = "import gpumagic; gpumagic.watch(); assert 0, 'Torch not compiled with CUDA enabled'"
    told = run_python(program, setup({"torch": "2.13.0"}), check=False).stderr
    assert "this PyTorch is built without CUDA" in told and "pip install torch" in told
