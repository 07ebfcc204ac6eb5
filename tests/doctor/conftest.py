"""A machine and an install for the doctor to examine."""

import os

import pytest

from doctors import NUMBA

STARTUP = """
import os, sys, testbed
from testbed import driver_devices
testbed.install(int(os.environ["SIMULATOR_GPUS"]))
machine, in_child = getattr(testbed, "machine", None), "doctor.steps" in " ".join(sys.orig_argv)
"""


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
