"""How --races is turned on, and the shadow memory that it takes."""

import subprocess
import sys

import pytest

import gpumagic as gm
from gpumagic.checks import coverage, shadow_memory
from notebook import extension_loaded
from shells import Shell

SETUP = """\
import cupy as cp
total = cp.RawKernel(r'''extern "C" __global__ void total(const float* x, float* out) {
    __shared__ float tile[64];
    int t = threadIdx.x;
    tile[t] = x[t];
    if (t == 0) out[blockIdx.x] = tile[t] + tile[t + 32];
}''', "total")
def run(blocks=1): total((blocks,), (64,), (x, out))
x, out = cp.ones(64, "f"), cp.zeros(300, "f")
"""
SCREEN = """\
RaceError: in kernel total, two threads access tile[32] with no barrier between them

  written by thread (32, 0, 0) of block (0, 0, 0), In[2], line 5
  --->  5      tile[t] = x[t];
  read by thread (0, 0, 0) of the same block, In[2], line 6
  --->  6      if (t == 0) out[blockIdx.x] = tile[t] + tile[t + 32];
  in run, In[2], line 8:  def run(blocks=1): total((blocks,), (64,), (x, out))
  queued by In[4], line 2:  run()

help: put __syncthreads() between lines 5 and 6, where every thread of the block reaches it.
note: if this race is intended, access tile through a volatile pointer.
note: CUDA is still usable, but the kernel's results cannot be trusted."""


@pytest.mark.unforked
def test_each_switch_turns_it_on_and_check_alone_does_not(cp, child_env):
    with extension_loaded(child_env()) as notebook:
        notebook.run(SETUP)
        assert notebook.run("%%device --check\nrun()").ok
        assert notebook.run("%%device --races\nrun()").text.strip() == SCREEN
        assert notebook.eval("gpumagic.last_error().stack[0].text") == "tile[t] = x[t];"
        for cell in (
            "with gpumagic.device(0, races=True): run()",
            "%%device --races --isolate\nrun()",
            "%gpu check races\nrun()",
            "%gpu check off\n%device --races\nrun()",
        ):
            assert notebook.run(cell).ename == "RaceError", cell
        assert notebook.run("%%device --check\nrun()").ok


def test_a_scripts_children_inherit_it(cp, child_env, tmp_path):
    (script := tmp_path / "a.py").write_text(f"{SETUP}run()")
    command = [sys.executable, "-m", "gpumagic", "run", "--races", sys.executable, script]
    done = subprocess.run(command, env=child_env(), capture_output=True, text=True)
    assert done.returncode == 1 and "RaceError: in kernel total" in done.stderr, done.stderr


def test_shadow_memory_is_capped_outside_the_pools_and_released(cp, machine):
    shell, gpu = Shell(SETUP), machine.gpus[0]
    shell.ok(
        'fill = cp.RawKernel(\'extern "C" __global__ void fill(float* x) '
        "{ x[blockIdx.x] = 1; }', 'fill')\nx = cp.empty(1 << 24, 'f')\n%gpu check races\n"
        "import testbed; pool = cp.get_default_memory_pool()\n"
        "used = lambda: (testbed.machine.gpus[0].used, pool.total_bytes())"
    )
    before, pool = shell.ok("used()")
    assert shell.ok("fill((4,), (1,), (x,)); used()") == (before + (64 << 20), pool)
    assert gpu.used == before and "in the first 12% of its outputs" in coverage.describe()[0]
    assert shell.ok(
        "%config GPUMagic.race_memory = 1\nfill((4,), (1,), (x,)); used()[0]"
    ) == before + (1 << 20)
    assert isinstance(shell.fails("run(300)"), gm.RaceError)
    assert "are watched in 38 of its blocks" in coverage.describe()[1]
    with gm.device(0, races=True):
        shell.ok("%gpu check off")
        shell.variables["fill"]((4,), (1,), (shell.variables["x"],))
    assert not shadow_memory._idle


def test_with_too_little_memory_the_launch_is_checked_plainly(cp, machine, capsys):
    shell = Shell(f"{SETUP}%gpu check on\nrun()\n%gpu check races")
    machine.gpus[0].used = machine.gpus[0].total - 1024
    shell.ok("run()")
    assert "--races cannot look at kernel total: cuda:0 has no" in capsys.readouterr().err
    assert coverage.describe()[0].startswith("checked partly: total (races are not looked for")
