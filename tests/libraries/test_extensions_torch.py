"""The kernels of load_inline and load are watched, and under --check, checked."""

import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

import extensions
import gpumagic as gm
from gpumagic.checks import coverage, inside
from shells import Shell

pytestmark = [pytest.mark.gpus(1), pytest.mark.needs("torch", "2.11")]
IMPORTS = """\
import ctypes, torch, extensions
from torch.utils.cpp_extension import load, load_inline
def p(tensor): return tensor.data_ptr()
x, y = torch.ones(100).cuda(), torch.zeros(100).cuda()
"""
BUILD = f"""\
kernels = r'''{extensions.KERNELS}'''
binding, launchers = extensions.sources()
ext = load_inline("quick", binding, kernels + launchers, no_implicit_headers=True)
"""
SMALL = "__global__ void bump(float* x, long at) {\n    x[at] += STEP;\n}\n"


@pytest.fixture
def shell():
    made = Shell(IMPORTS)
    made.ok(BUILD)
    return made


@pytest.fixture
def checked(shell):
    shell.ok("%gpu check on")
    return shell


def test_a_later_fault_names_the_function_and_its_stack(shell):
    shell.ok("def step():\n    ext.three(p(x), 1 << 40)")
    shell.run("step()")
    shell.fails("x.cpu()")
    error = gm.last_error()
    assert error.kernel == "quick.three" and error.stack[0].text == "ext.three(p(x), 1 << 40)"
    assert "%gpu check on looks for the bad line" in str(error)


@pytest.mark.parametrize("header", ["", "%%device 0\n"])
def test_a_refused_launch_gets_a_notice_and_is_named_by_the_call_that_raises(shell, capsys, header):
    shell.ok("def step():\n    ext.sized(p(x), 1, 2048)")
    shell.ok(f"{header}step()")
    notice = capsys.readouterr().err
    assert notice.count("gpumagic:") == 1 and "in step, In[3], line 2: ext.sized(" in notice
    assert "a launch in quick.sized was refused" in notice
    shell.fails("x + x")
    assert gm.last_error().stack[0].text == "ext.sized(p(x), 1, 2048)"
    assert "noticed later, at In[5]" in str(gm.last_error())


@pytest.mark.parametrize("switch", ["on", "off"])
def test_a_refusal_that_the_extension_handles_is_silent(shell, capsys, switch):
    assert shell.ok(f"%gpu check {switch}\next.with_a_fallback(p(y)); y.cpu()[0]") == 1
    assert "refused" not in capsys.readouterr().err and gm.last_error() is None


@pytest.mark.parametrize("switch", ["on", "off"])
def test_the_default_stream_stays_in_order_with_a_guards(shell, switch):
    shell.ok(f"%gpu check {switch}\ns, host = torch.cuda.Stream(), torch.ones(100).pin_memory()")
    work = "y.copy_(host, non_blocking=True); ext.three(p(y), 0); y.cpu()[:2].tolist()"
    assert shell.ok(f"%%device 0 --stream s\n{work}") == [3, 2]


@pytest.mark.parametrize("switch", ["on", "off"])
def test_a_graph_captures_the_original(shell, switch):
    shell.ok(
        f"%gpu check {switch}\nimport cupy as cp\ns = cp.cuda.Stream(non_blocking=True)\n"
        "torch.cuda.synchronize()"
    )
    shell.ok(
        "%%device 0 --stream s\ns.begin_capture(); ext.on_a_stream(p(y), 0, s.ptr)\n"
        "g = s.end_capture()"
    )
    assert shell.ok("g.launch(s); g.launch(s); s.synchronize(); y.cpu()[0]") == 2


AS_BEFORE = f"""\
{IMPORTS}{BUILD}
import copy, inspect, pickle, pydoc, warnings
f = ext.three
class Holder: method = f
class Bump(torch.autograd.Function):
    forward = staticmethod(lambda ctx, v: v * f(p(y), 0))
    backward = staticmethod(lambda ctx, g: g * f(p(y), 0))
def model(v): return v.sin() * f(p(y), 0) + 1
graphs, leaf = [], torch.ones(2, requires_grad=True)
warnings.simplefilter("ignore")
print(torch.compile(model, backend=lambda g, _: graphs.append(g) or g)(leaf), len(graphs))
Bump.apply(leaf).sum().backward()
print(leaf.grad, Holder().method(p(y), 0), y.cpu()[0])
print(repr(f), f.__qualname__, inspect.signature(f))
print(pydoc.render_doc(f), pydoc.render_doc(ext), pickle.dumps(f))
print(pickle.loads(pickle.dumps(f)) is f, copy.deepcopy(f) is f)
try: f("text")
except TypeError as error: print(error)
print(__import__("os").stat(ext.__file__).st_mtime_ns)
"""


def test_the_functions_behave_as_before_and_nothing_is_rebuilt(child_env, tmp_path):
    (script := tmp_path / "a.py").write_text(AS_BEFORE)
    plain, checked = (
        subprocess.run(
            [sys.executable, *how, script], env=child_env(), capture_output=True, text=True
        )
        for how in ([], ["-m", "gpumagic", "run", "--check"])
    )
    assert plain.returncode == 0 and checked.stdout == plain.stdout, plain.stderr + checked.stderr


@pytest.mark.parametrize("verbose", [False, True])
def test_a_compile_error_is_shown_at_its_line_in_the_cell(capsys, verbose):
    shell = Shell(IMPORTS)
    shell.ok(f"# the kernel\nkernel = '''#include <cstdint>\n{SMALL}'''")
    options = f"no_implicit_headers=True, {verbose=}"
    error = shell.fails(f"load_inline('broken{verbose}', '', '// more\\n' + kernel, {options})")
    shown, notices = capsys.readouterr()
    assert type(error) is RuntimeError and len(shown.strip().splitlines()) < 12, shown
    assert 'identifier "STEP" is undefined, in In[2], line 4' in shown and "x[at] += STEP;" in shown
    assert notices.count("repeating the failed step") == verbose


def test_an_error_of_the_assembler_is_shown(capsys):
    shell = Shell(IMPORTS)
    kernel = '__global__ void k() { asm volatile("membar.everywhere;"); }'
    shell.fails(f"load_inline('assembly', '', {kernel!r}, no_implicit_headers=True)")
    assert "Unknown modifier '.everywhere'" in capsys.readouterr().out


def test_a_cpu_tensor_is_named_and_cuda_survives(checked):
    if checked.ok("import cupy; cupy.cuda.runtime.deviceGetAttribute(88, 0)"):
        pytest.skip("this GPU can reach pageable memory")
    checked.ok("plain, pinned = torch.zeros(4), torch.zeros(4).pin_memory()")
    error = checked.fails("ext.three(p(plain), 2)")
    assert error.messages[0] == "kernel bump reads x, which is in host memory"
    assert checked.ok("ext.three(p(pinned), 2); pinned.tolist()") == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("inputs", "call", "slip", "answer", "said", "line"),
    [
        (
            "a, b = torch.arange(120).byte(), torch.zeros(40).byte()",
            "ext.gray(p(a), p(b), 40)",
            "ext.gray(p(a), p(b), 41)",
            "torch.arange(40, 80).byte()",
            "kernel grayscale reads rgb[120], but rgb has 120 elements",
            5,
        ),
        (
            "a, b = torch.arange(36.).view(6, 6), torch.zeros(6, 6)",
            "ext.matmul(p(a), p(a), p(b), 6, 6)",
            "ext.matmul(p(a), p(a), p(b), 6, 8)",
            "a.cpu() @ a.cpu()",
            "kernel product reads a[36], but a has 36 elements",
            12,
        ),
        (
            "a, b = torch.ones(100), torch.zeros(1)",
            "ext.total(p(a), p(b), 100, 32)",
            "ext.total(p(a), p(b), 100, 64)",
            "torch.tensor([100.])",
            "kernel reduce writes partial[32], but partial has 32 elements",
            23,
        ),
    ],
    ids=["grayscale", "product", "reduction"],
)
def test_typical_kernels(checked, inputs, call, slip, answer, said, line):
    assert checked.ok(f"{inputs}; a, b = a.cuda(), b.cuda(); {call}; b.cpu().equal({answer})")
    error = checked.fails(slip)
    assert isinstance(error, gm.BoundsError) and error.messages[0] == said, error
    frame, text = gm.last_error().stack[0], extensions.KERNELS.split("\n")[line - 1].strip()
    assert (frame.cell, frame.line, frame.text) == (2, line, text)
    assert gm.last_error().stack[-1].text == slip and checked.ok(call) == 7
    assert coverage.describe() == [f"checked fully: {said.split()[1]}"]


@pytest.mark.parametrize("name", ["explicit", "cooperative", "configured"])
def test_each_kind_of_launch_is_checked(checked, name):
    assert checked.ok(f"ext.{name}(p(y), 99); y.cpu().sum()") == 1
    assert "x[100], but x has 100 elements" in str(checked.fails(f"ext.{name}(p(y), 100)"))


def test_constants_structs_and_anonymous_namespaces(checked):
    assert checked.ok("ext.weighed(p(y), 5, 1); y.cpu()[5]") == 3
    assert "reads weights[2], but" in str(checked.fails("ext.weighed(p(y), 5, 2)"))
    said = "element 100 of the pointer at byte 8 of x, but it has 100 elements"
    assert said in str(checked.fails("ext.weighed(p(y), 100, 0)"))


def test_the_other_launches_of_a_call_run_once_each(checked):
    assert isinstance(checked.fails("ext.three(p(y), 1 << 40)"), gm.BoundsError)
    assert checked.ok("y.cpu()[:3].tolist()") == [1, 1, 0]


def test_an_end_pointer_is_no_false_alarm(checked, capsys):
    checked.ok("a, b = torch.ones(128).cuda(), torch.zeros(128).cuda()")
    assert checked.ok("ext.ends(p(a), 128, p(b)); p(b) - p(a), b.cpu()[0]") == (512, 2)
    assert "cannot" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("sized(p(y), 1, 2048)", "the block's x size is 2048"),
        ("sized(p(y), 0, 32)", "its grid is (0, 1, 1)"),
        ("with_its_own_check(p(y))", "the block's x size is 2048"),
    ],
)
def test_a_refusal_names_the_kernel_and_leaves_no_error_behind(checked, call, said):
    assert f"bump was not launched: {said}" in str(checked.fails(f"ext.{call}"))
    assert checked.run("x + x").success


def test_a_caller_that_is_not_wrapped_gets_the_error_at_its_line(checked, capsys):
    checked.ok(
        "def operator(at):\n    three = ctypes.CDLL(ext.__file__).three_\n"
        "    three(ctypes.c_long(p(y)), ctypes.c_long(at))\n    return 'it went on'"
    )
    assert isinstance(checked.fails("operator(100)"), gm.BoundsError)
    assert gm.last_error().stack[1].function == "operator"
    assert checked.ok("y.cpu()[:2].tolist()") == [1, 1]
    thread = threading.Thread(target=checked.variables["operator"], args=[100], name="loader")
    thread.start(), thread.join()
    assert 'in thread "loader", where it cannot be raised, BoundsError' in capsys.readouterr().err


def test_a_refusal_that_such_a_caller_raises_by_itself_names_the_kernel(checked):
    checked.fails(
        "launch = ctypes.CDLL(ext.__file__).with_its_own_check_\nlaunch.restype = ctypes.c_char_p\n"
        "raise RuntimeError(f'CUDA error: {launch(ctypes.c_long(p(y))).decode()}')"
    )
    assert gm.last_error().kernel == "bump" and "x size is 2048" in str(gm.last_error())


def test_races_are_found(shell):
    assert shell.ok("%gpu check races\next.total(p(x), p(y), 100, 32); y.cpu()[0]") == 100
    assert "for a sum, atomicAdd(&x[i], value)" in str(shell.fails("ext.sized(p(y), 1, 2)"))


def test_a_backward_pass_raises_at_its_line(checked):
    error = checked.fails(
        "class Bump(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, v: v.clone())\n"
        "    @staticmethod\n    def backward(ctx, g):\n        ext.three(p(y), 100)\n"
        "Bump.apply(x.requires_grad_()).backward(y)"
    )
    assert isinstance(error, gm.BoundsError)
    assert [each.function for each in gm.last_error().stack] == ["bump", "backward", "<module>"]


def test_an_interrupt_stops_an_endless_kernel(checked, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(inside, "NOTICE_SECONDS", 0.1)
    monkeypatch.setattr(inside, "say", lambda text: os.kill(os.getpid(), signal.SIGINT))
    assert isinstance(checked.fails("ext.endless(p(y))"), KeyboardInterrupt)
    assert "while (!*x);" in gm.last_error().stack[0].text


def test_the_slots_and_the_functions_are_put_back_and_an_earlier_load_is_found(shell):
    from gpumagic.libraries.extensions import launches, slots

    def targets():
        library = shell.ok("ctypes.CDLL(ext.__file__)")
        return [slots._read("Q", each) for each in slots.find(library, launches.ENTRIES)]

    before = targets()
    shell.ok("%gpu check on")
    assert not set(targets()) & set(before)
    shell.ok("%unload_ext gpumagic")
    assert targets() == before and shell.ok("ext.three.__self__ is ext")
    shell.ok("%load_ext gpumagic\n%gpu check on")
    assert isinstance(shell.fails("ext.three(p(y), 100)"), gm.BoundsError)


def test_a_bug_of_ours_loses_no_launch(checked, monkeypatch, capsys):
    monkeypatch.delenv("GPUMAGIC_RAISE")
    monkeypatch.setattr("gpumagic.libraries.extensions.builds.Build.program", None)
    assert checked.ok("ext.three(p(y), 2); y.cpu()[:4].tolist()") == [1, 1, 1, 0]
    assert "because of an error in gpumagic" in capsys.readouterr().err


def test_another_allocator_is_listed(checked, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    assert checked.ok("ext.three(p(y), 2); y.cpu().sum()") == 3
    assert "not checked inside: bump (PyTorch is using another" in coverage.describe()[0]


def test_files_are_compiled_again_once_and_never_after_a_change(tmp_path, monkeypatch, capsys):
    from gpumagic.libraries.extensions import builds

    binding, launcher = extensions.sources({"one": "bump<<<1, 1>>>(F(a), b);"})
    (tmp_path / "binding.cpp").write_text(binding)
    (tmp_path / "bump.cuh").write_text(SMALL.replace("STEP", "1"))
    (tmp_path / "main.cu").write_text(f'#include "bump.cuh"\n{launcher}')
    (tmp_path / "build").mkdir()
    monkeypatch.chdir(tmp_path)
    shell = Shell(
        f"{IMPORTS}ext = load('files', ['binding.cpp', 'main.cu'], build_directory='build',\n"
        "    extra_cuda_cflags=['--default-stream', 'per-thread'], extra_ldflags=['-Wl,-z,now'])\n"
        "%gpu check on"
    )
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(builds, "PROGRESS_SECONDS", 0.01)
        patch.setattr(builds, "say", lambda t: "still" in t and os.kill(os.getpid(), signal.SIGINT))
        assert isinstance(shell.fails("ext.one(p(y), 0)"), KeyboardInterrupt)
    assert shell.ok("torch.cuda.synchronize(); y.cpu()[0]") == 1

    again = "%reload_ext gpumagic\n%gpu check on\n"
    for cell, compiles in (("", 1), (again, 0)):
        assert "bump.cuh, line 2: x[at] += 1;" in str(shell.fails(f"{cell}ext.one(p(y), 100)"))
        assert capsys.readouterr().err.count("is compiling main.cu") == compiles
    next(tmp_path.glob("build/*.ptx")).unlink()
    (tmp_path / "bump.cuh").write_text(SMALL.replace("STEP", "5"))
    assert shell.ok(f"{again}ext.one(p(y), 0); torch.cuda.synchronize(); y.cpu()[0]") == 2
    assert "has changed since" in coverage.describe()[0]
