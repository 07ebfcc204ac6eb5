"""Who else is on a GPU."""

import getpass
import json
import os
import subprocess
import sys

import pytest

import gpumagic
from gpumagic.backends.cuda import processes
from gpumagic.monitor.snapshot import Status

GIB = 2**30


@pytest.fixture
def start(child_env, tmp_path):
    """Starts a process with a secret among its arguments, and gives its id."""
    children = []

    def start(gpus=1, name="trainer"):
        (tmp_path / name).symlink_to(sys.executable)
        command = [tmp_path / name, "-c", "print(flush=True); input()", "--token=secret"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        env = (
            child_env(gpus, PYTHONHOME=sys.base_prefix) if gpus else {"PYTHONHOME": sys.base_prefix}
        )
        children.append(subprocess.Popen(command, env=env, **pipes))
        children[-1].stdout.readline()
        return children[-1].pid

    yield start
    for child in children:
        child.communicate(b"\n")


def rows(status):
    return [" ".join(line.split()) for line in repr(status).splitlines()]


def test_each_process_has_its_id_user_command_and_memory(machine, cp, start):
    other = start(name="<b>x")
    machine.gpus[0].others = {other: 3 * GIB}
    kept = cp.empty(GIB, "b")
    status, user = gpumagic.status(), getpass.getuser()
    own, theirs = status.gpus[0].processes
    assert (own.pid, own.memory, own.is_this) == (os.getpid(), kept.size, True)
    assert f"cuda:0 {other} {user} <b>x 3.0 GiB" in rows(status)
    assert f"cuda:0 {os.getpid()} (this one) {user} {own.command} 1.0 GiB" in rows(status)
    assert not theirs.is_this and "<b>x" not in status._repr_html_()
    plain = json.dumps(status.to_dict())
    assert "secret" not in plain and Status.from_dict(json.loads(plain)) == status


def test_in_a_container_the_hosts_id_is_not_taken_for_a_local_process(machine, start, monkeypatch):
    monkeypatch.setattr(processes, "_sees_all", lambda: False)
    machine.gpus[0].others = {start(0, "unrelated"): 2 * GIB, start(): GIB}
    listed = gpumagic.status().gpus[0].processes
    assert [each.command for each in listed] == [None, "trainer"]


def test_a_lone_process_on_this_ones_gpu_is_this_one(machine, cp):
    machine.gpus[0].own_id = 4_000_000
    cp.empty(1)
    (own,) = gpumagic.status().gpus[0].processes
    assert own.is_this and own.user == getpass.getuser()


def test_what_nvml_hides_is_na(machine, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    machine.gpus[1].used = 5 * GIB
    assert "cuda:1 n/a n/a n/a 5.0 GiB" in rows(gpumagic.status())
    machine.nvml_unsupported.add("RunningProcesses")
    assert gpumagic.status().gpus[0].processes is None
    assert "cuda:0 n/a n/a n/a n/a" in rows(gpumagic.status())


def test_a_long_list_is_cut_and_folded(machine):
    machine.gpus[0].others = dict.fromkeys(range(4_000_000, 4_000_020), 2**20)
    status = gpumagic.status()
    assert len(status.gpus[0].processes) == 20
    assert any(row.endswith("4 more 4.0 MiB") for row in rows(status))
    assert "<summary>Processes" in status._repr_html_()
