"""The checks of direct launches: refusals under --check, notices without it, and redzones."""

import sysconfig

import pytest

import gpumagic as gm
from shells import Shell

SETUP = """\
import cupy as cp, numpy as np, gpumagic as gm
def make(name, parameters="float* x, float value", body=""):
    return cp.RawKernel(f'extern "C" __global__ void {name}({parameters}) {{{body}}}', name)
fill, x, one = make("fill"), cp.zeros(256, "f"), np.float32(1)
def step(value, block=64):
    fill((4,), (block,), (x, value))
"""
ADD = """\
.version 8.0
.target sm_75
.address_size 64
.visible .entry add(.param .u64 x, .param .f32 value, .param .u32 n) { ret; }
"""


@pytest.fixture
def shell(cp):
    return Shell(SETUP)


def test_under_check_every_call_is_refused_as_launch_would(shell):
    direct = shell.fails("%%device 0 --check\nstep(one)\nstep(1.5)")
    launched = shell.fails("gm.launch(fill, (4,), (64,), (x, 1.5))")
    assert isinstance(direct, gm.LaunchError) and direct.messages[0] == launched.messages[0]
    assert "in step, In[1], line 7: fill((4,), (block,), (x, value))" in direct.messages


def test_without_it_a_places_first_call_gets_a_notice_and_runs(shell, machine, capsys):
    shell.ok("for _ in range(3): step(1.5)")
    said = capsys.readouterr().err
    assert said.count("gpumagic:") == 1 and len(machine.launches) == 3
    assert "In[1], line 7" in said and "numpy.float32(value)" in said and "--check" in said
    shell.ok("step(1.5)\nstep(2.5)")
    assert not capsys.readouterr().err


def test_a_fault_after_such_a_notice_names_check(shell, machine):
    machine.plant("fill", 700)
    shell.fails("fill((4,), (64,), (1.5, x))\nx.get()")
    assert gm.last_error().notes[-1].endswith("%gpu check on refuses that.")


def test_a_launch_that_the_driver_refuses_names_the_limit(shell, capsys):
    error = shell.fails("for block in (64, 2048): step(one, block)")
    assert not isinstance(error, gm.Error) and not capsys.readouterr().err
    assert "x size is 2048, but cuda:0 allows at most 1024" in gm.last_error().notes[-1]


def test_a_launch_inside_an_installed_package_is_left_alone(shell, capsys):
    file = f"{sysconfig.get_path('purelib')}/package.py"
    shell.variables["code"] = compile("fill((4,), (64,), (x[::2], one))", file, "exec")
    shell.ok("exec(code, dict(globals()))")
    shell.ok("%%device 0 --check\nexec(code, dict(globals()))")
    assert not capsys.readouterr().err


def test_a_kernel_that_cannot_be_watched_is_named_once(shell, capsys):
    shell.ok("old = cp._core.RawKernel(fill.code, 'fill')")
    shell.ok("%%device 0 --check\npass")
    shell.ok("%%device 0 --check\npass")
    assert capsys.readouterr().err.count("--check cannot see direct calls of old.") == 1


@pytest.mark.parametrize("line", ["import early", "from early import run"])
def test_so_is_one_in_a_file(shell, capsys, tmp_path, monkeypatch, line):
    source = "import cupy\nold = cupy._core.RawKernel('', 'k')\ndef run(): pass"
    (tmp_path / "early.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    shell.ok(f"{line}\n%config GPUMagic.check = True")
    assert "--check cannot see direct calls of early.old." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("x, one, 256", None),
        ("x, 0.0, np.int64(-3)", None),
        ("x, one", "it takes 3 arguments, but got 2"),
        ("x, 1.5, 256", "argument 2 is a Python float of 8 bytes, but the parameter has 4"),
        ("x, one, x", "argument 3 is an array"),
        ("one, one, 1", "argument 1 is a NumPy float32 of 4 bytes, but the parameter has 8"),
        ("x, one, 1 << 40", "argument 3 is a Python int"),
    ],
)
def test_a_file_of_ptx_is_checked_by_the_drivers_record(shell, tmp_path, arguments, said):
    (path := tmp_path / "add.ptx").write_text(ADD)
    shell.ok(f"add = cp.RawModule(path={str(path)!r}).get_function('add')")
    error = shell.run(f"%%device 0 --check\nadd((1,), (1,), ({arguments}))").error_in_exec
    assert said in str(error) if said else error is None


def writer(start, size):
    """Returns a kernel that hides its pointer's origin, so that only redzones catch it."""
    body = "__shared__ char* volatile p; p = (char*)y;"
    return f'make("writer", "float* y", "{body} memset(p + {start}, 0xAB, {size});")'


@pytest.mark.parametrize(
    ("start", "size", "view", "said"),
    [
        (0, 400, "", None),
        (400, 96, "", "wrote 96 bytes past the end of argument 1 (`float* y`)"),
        (-4, 4, "", "wrote 4 bytes before the start of argument 1"),
        (0, 912, "", "wrote 512 bytes or more past the end"),
        (200, 4, "[50:]", "4 bytes past the end of the array behind argument 1"),
    ],
)
@pytest.mark.parametrize("call", ["k((1,), (1,), (y{},))", "gm.launch(k, (1,), (1,), (y{},))"])
def test_a_write_into_a_guard_redzone_is_an_error(shell, surfacing, start, size, view, said, call):
    shell.ok(f"%device 0 --stream s --check\nk = {writer(start, size)}")
    shell.ok("y, neighbour = cp.zeros(100, 'f'), cp.zeros(100, 'f')")
    error = shell.run(call.format(view)).error_in_exec
    if said:
        assert isinstance(error, gm.BoundsError) and said in error.messages[0]
        assert gm.last_error().kernel == "writer" and not gm.last_error().sticky
    else:
        assert error is None
    shell.ok("fill((1,), (1,), (y, one))")
    assert not shell.ok("neighbour.get().any()")


def test_a_capture_holds_no_redzone_work(shell, machine):
    shell.ok("%device 0 --check\ns = cp.cuda.Stream(non_blocking=True)\nstep(one)")
    shell.ok("x = cp.zeros(256, 'f')")
    shell.ok("with s:\n  s.begin_capture()\n  step(one)\n  graph = s.end_capture()")
    assert [work.kind for work in machine.captured] == ["kernel"]


def test_the_users_pool_its_limit_and_the_memory_listing_keep_working(shell, cp, capsys):
    shell.ok("pool = cp.cuda.MemoryPool(); pool.set_limit(1 << 22)")
    shell.ok("cp.cuda.set_allocator(pool.malloc)")
    shell.ok("%%device 0 --check\nbig = cp.empty(3 << 20, 'u1'); view = big[5:]")
    pool = shell.variables["pool"]
    assert pool.used_bytes() == (3 << 20) + 1024 and cp.cuda.get_allocator() == pool.malloc
    error = shell.fails("%%device 0 --check\ncp.empty(3 << 20, 'u1')")
    assert isinstance(error, cp.cuda.memory.OutOfMemoryError)
    assert "big, view" in str(gm.last_error()) and "3.0 MiB" in str(gm.last_error())
    shell.ok("del big, view")
    assert pool.used_bytes() == 0
