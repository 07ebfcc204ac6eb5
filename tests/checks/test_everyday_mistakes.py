"""What --check says of CuPy launches with views, bare addresses, and resolved types."""

import pytest

import gpumagic as gm
from gpumagic.checks import coverage
from shells import Shell

SETUP = """\
import cupy as cp, numpy as np
def make(parameters, body, before=""):
    return cp.RawKernel(f'{before}\\nextern "C" __global__ void k({parameters}) {{ {body} }}', "k")
put = make("float* x, int at", "x[at] = 1;")
ONE, older = ((1,), (1,)), cp.zeros(30, "f")
%gpu check on
newer = cp.zeros(30, "f")
"""


@pytest.fixture
def shell(cp):
    return Shell(SETUP)


@pytest.mark.parametrize(("index", "said"), [(10, "x[10]"), (-2, "x[-2]"), (9, None)])
def test_a_write_outside_a_view_is_made_and_gets_one_notice(shell, capsys, index, said):
    shell.ok(f"for _ in range(2): put(*ONE, (newer[10:20], {index}))")
    notices = capsys.readouterr().err
    assert shell.ok("newer.get().argmax()") == 10 + index
    assert notices.count("gpumagic:") == bool(said)
    assert not said or f"writes {said}, outside a view of 10 elements, in k" in notices


@pytest.mark.parametrize("array", ["older", "newer"])
@pytest.mark.parametrize("form", ["{}.data", "{}.data.ptr", "np.uint64({}.data.ptr)"])
def test_an_address_has_the_bounds_that_were_requested(shell, capsys, array, form):
    shell.ok(f"put(*ONE, ({form.format(array)}, 29))")
    error = shell.fails(f"put(*ONE, ({form.format(array)}, 30))")
    assert error.messages[0] == "kernel k writes x[30], but x has 30 elements"
    error = shell.fails(f"put(*ONE, ({form.format(array + '[20:]')}, 10))")
    assert "x[10], past the end of the allocation that it points into" in error.messages[0]
    assert "gpumagic:" not in capsys.readouterr().err


def test_a_pointers_dtype_and_layout_are_not_checked(shell):
    assert shell.run("put(*ONE, (cp.zeros((4, 4))[:, ::2].data, 31))").success


def test_an_address_that_no_pool_knows_is_listed_as_partly_checked(shell, capsys):
    shell.ok("put(*ONE, (cp.cuda.runtime.malloc(8), 1))")
    assert "that no pool knows" in capsys.readouterr().err
    assert coverage.describe()[0].startswith("checked partly: k")


PAGEABLE_MEMORY_ACCESS = 88  # of CUdevice_attribute


@pytest.mark.parametrize("switch", ["on", "races"])
def test_an_address_in_host_memory_is_an_error_only_if_it_is_accessed(cp, shell, capsys, switch):
    if cp.cuda.runtime.deviceGetAttribute(PAGEABLE_MEMORY_ACCESS, 0):
        pytest.skip("this GPU can reach pageable memory")
    shell.ok(
        f"%gpu check {switch}\nhost = np.zeros(4, 'f')\n"
        "maybe = make('float* x, int at', 'if (at >= 0) x[at] = 1;')"
    )
    shell.ok("maybe(*ONE, (host.ctypes.data, -1))")
    assert "gpumagic:" not in capsys.readouterr().err
    error = shell.fails("maybe(*ONE, (host.ctypes.data, 1))")
    assert error.messages[0] == "kernel k writes x, which is in host memory"
    assert shell.ok("put(*ONE, (newer, 1)); newer.get().sum(), host.sum()") == (1, 0)


@pytest.mark.parametrize(("offset", "at"), [(0, 0), (-4, 1), (4096, -1)])
@pytest.mark.parametrize("allocate", ["malloc(4096)", "hostAlloc(4096, 0)"])
def test_memory_that_the_driver_knows_is_not_taken_for_host_memory(shell, allocate, offset, at):
    shell.ok(f"address = cp.cuda.runtime.{allocate}")
    assert shell.run(f"put(*ONE, (address + {offset}, {at}))").success


def test_a_gpu_that_reaches_pageable_memory_may_use_a_host_address(shell, machine, monkeypatch):
    gpu, usual = machine.gpus[0], machine.gpus[0].attribute
    monkeypatch.setattr(gpu, "attribute", lambda key: key == PAGEABLE_MEMORY_ACCESS or usual(key))
    shell.ok("host = np.zeros(4, 'f'); maybe = make('float* x, int at', 'if (at >= 0) x[at] = 1;')")
    shell.ok("maybe(*ONE, (host.ctypes.data, -1))")
    assert coverage.describe()[0].startswith("checked partly: k")


BODY = "__global__ void twice(const {0}* x, {0}* y, {0} by) {{ *y = by * *x; }}"
FORMS = {
    "a template": ("template <class T, int N> " + BODY.format("T"), "twice<float, 16>"),
    "a plain name": (BODY.format("float"), "twice"),
    "a namespace": (f"namespace ops {{ using real = float; {BODY.format('real')} }}", "ops::twice"),
    "a typedef": ('typedef float real; extern "C" ' + BODY.format("real"), None),
    "a macro": ('#define REAL float\nextern "C" ' + BODY.format("REAL"), None),
}


@pytest.mark.parametrize("form", FORMS)
def test_types_are_checked_however_they_are_spelled(shell, form):
    code, expression = FORMS[form]
    shell.ok(
        f"module = cp.RawModule(code={code!r}, name_expressions={expression and [expression]})\n"
        f"k, two = module.get_function({expression or 'twice'!r}), np.float32(2)\n"
        "k(*ONE, (cp.ones(1, 'f'), newer, two))"
    )
    assert shell.ok("newer[0].item()") == 2
    assert shell.fails("k(*ONE, (cp.ones(1), newer, two))").messages[0] == (
        "twice was not launched: argument 1 (`float* x`) is an array of float64, which the kernel "
        "would read as float32"
    )
    assert "(`float by`) is the Python float 2.0" in str(
        shell.fails("k(*ONE, (older, newer, 2.0))")
    )


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("Pair* p", "cp.zeros(2)"),
        ("Pair p", "np.ones(1, 'f,i')"),
        ("address p", "newer"),
        ("scalar (*p)[4]", "cp.zeros((2, 4), 'f')"),
        ("complex<scalar>* p", "cp.zeros(2, 'F')"),
        ("Colour p", "1"),
    ],
)
def test_what_the_compiler_spells_otherwise_still_passes(shell, parameter, value):
    before = (
        "#include <cupy/complex.cuh>\nstruct Pair { float a; int b; }; enum Colour { RED };\n"
        "typedef float scalar; typedef long address;"
    )
    assert shell.run(f"make({parameter!r}, '', {before!r})(*ONE, ({value},))").success


@pytest.mark.parametrize(
    ("stride", "step"),
    [
        ("int lda", "np.int32(8)"),
        ("long long pitch", "32"),
        ("Shape s", "np.array([(5, 8)], 'i,i')"),
    ],
)
def test_a_submatrix_passes_with_its_stride_and_keeps_its_bounds(shell, capsys, stride, step):
    body, before = "a[threadIdx.x * 8 + 4] = 1;", "struct Shape { int width, lda; };"
    shell.ok(f"k, big = make('float* a, {stride}', {body!r}, {before!r}), cp.zeros((4, 8), 'f')")
    shell.ok(f"k((1,), (4,), (big[:, :5], {step}))")
    assert shell.ok("big[:, 4].tolist()") == [1] * 4 and not capsys.readouterr().err
    assert isinstance(shell.fails(f"k((1,), (5,), (big[:, :5], {step}))"), gm.BoundsError)
    refusal = shell.fails(f"k(*ONE, (cp.zeros((4, 9), 'f')[:, :5], {step}))")
    assert "no argument is its stride of 9 elements" in str(refusal)
    shell.ok(f"k(*ONE, (big.T[:5], {step}))")
    assert "is a transposed view" in capsys.readouterr().err


@pytest.mark.parametrize(
    "timing",
    [
        "%timeit -n 2 -r 2 put(*ONE, (newer, 0))",
        "from cupyx.profiler import benchmark\nbenchmark(put, (*ONE, (newer, 0)), n_repeat=2)",
    ],
)
def test_timing_a_checked_kernel_gets_one_notice(shell, capsys, timing):
    shell.ok("put(*ONE, (newer, 0))")
    assert not capsys.readouterr().err
    shell.ok(timing)
    assert capsys.readouterr().err.count("kernel k is being timed under --check") == 1
