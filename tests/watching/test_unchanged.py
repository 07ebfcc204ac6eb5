"""Watching changes nothing else."""

import abc
import copy
import gc
import os
import pickle
import time
import traceback

import cloudpickle
import pytest

import gpumagic as gm
import sample_kernels as kernels
from children import run_python
from shells import KERNELS, Shell

SOURCE = 'extern "C" __global__ void fault_700() {}'
MAKERS = {
    "RawKernel": (SOURCE, "fault_700"),
    "ElementwiseKernel": ("T x", "T y", "y = x", "fault_700"),
    "ReductionKernel": ("T x", "T y", "x", "a + b", "y = a", "0", "fault_700"),
}


@pytest.mark.parametrize("name", MAKERS)
def test_types_and_pickles_are_cupys_own_and_unloading_puts_them_back(cp, name):
    original = getattr(cp, name)
    older, shell = original(*MAKERS[name]), Shell()
    kind = getattr(cp, name)
    kernel = kind(*MAKERS[name])

    class Own(kind):
        pass

    assert kind is not original and repr(kind) == repr(original)
    assert isinstance(older, kind) and isinstance(kernel, original) and issubclass(original, kind)
    assert not isinstance(kernel, Own) and isinstance(Own(*MAKERS[name]), kind)
    for protocol in (2, pickle.HIGHEST_PROTOCOL):
        stored = pickle.dumps(kernel, protocol)
        assert b"gpumagic" not in stored and type(pickle.loads(stored)) is original
    shell.ok("%unload_ext gpumagic")
    assert getattr(cp, name) is original


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_stays_watched(cp, machine, name, duplicate):
    shell = Shell(KERNELS)
    shell.variables["k"] = duplicate(getattr(cp, name)(*MAKERS[name]))
    arguments = "*G" if name == "RawKernel" else "cp.zeros(2)"
    shell.fails(f"k({arguments})\ncp.cuda.Device().synchronize()")
    assert gm.last_error().kernel == "fault_700"


def test_a_kernel_is_watched_again_after_a_reload_and_not_in_between(cp, machine):
    shell = Shell(KERNELS)
    shell.ok("%unload_ext gpumagic")
    shell.ok("ok(*G)")
    assert not machine.calls["cuStreamWriteValue32"]
    shell.ok("%load_ext gpumagic")
    shell.fails("bad(*G)\ncp.cuda.Device().synchronize()")
    assert gm.last_error().kernel == "fault_700"


def test_a_modules_kernel_shares_its_module(cp, machine):
    shell = Shell(KERNELS)
    shell.ok(f"module = cp.RawModule(code={SOURCE!r}); k = module.get_function('fault_700')")
    assert shell.ok("k.kernel.module is module.module")


def test_cupys_own_kernels_are_not_watched(cp, machine):
    shell = Shell(KERNELS)
    shell.ok("import cupyx.scipy.special as special; x = cp.zeros(4)")
    shell.ok("(x + x).sum(); special.erf(x); special.zeta(x, x); cp.clip(x, 0, 1);")
    assert machine.launches and not machine.calls["cuStreamWriteValue32"]


def test_no_array_and_no_frame_is_kept_alive(cp):
    shell = Shell(KERNELS + "k = cp.ElementwiseKernel('T x', 'T y', 'y = x', 'same')")
    shell.ok("import weakref\ndef step():\n    x = cp.zeros(4); k(x)\n    return weakref.ref(x)")
    gc.disable()
    assert shell.ok("step()() is None")


def test_an_exception_is_as_without_it(cp):
    shell = Shell(KERNELS)
    shell.ok(
        "def caught(kernel):\n    try: kernel((1,), (4096,), ())\n"
        "    except Exception as error: return error"
    )
    watched, plain = shell.ok("caught(ok), caught(old_ok)")
    assert type(watched) is type(plain) and pickle.dumps(watched) == pickle.dumps(plain)
    frames = [[f.name for f in traceback.extract_tb(e.__traceback__)] for e in (watched, plain)]
    assert frames[0] == frames[1]


@pytest.mark.parametrize("mode", ["Global", "Relaxed"])
def test_a_graph_holds_only_the_users_work(cp, machine, mode):
    shell = Shell(KERNELS + "s = cp.cuda.Stream(); ok.compile()")
    shell.ok(
        f"with s:\n    s.begin_capture(mode=cp.cuda.runtime.streamCaptureMode{mode})\n"
        "    ok(*G); ok(*G)\n    graph = s.end_capture()\n    graph.launch(); bad(*G)"
    )
    assert [work.kind for work in machine.captured] == ["kernel", "kernel"]
    shell.fails("s.synchronize()")
    assert gm.last_error().kernel == "fault_700" and "could also have caused" not in str(
        gm.last_error()
    )


@pytest.mark.unforked
@pytest.mark.gpus(1)
@pytest.mark.parametrize("order", [["cupy", "watch"], ["watch", "cupy"]])
def test_it_imports_no_library_and_starts_no_cuda_in_either_order(machine, child_env, order):
    steps = {
        "cupy": "import cupy",
        "watch": "before = set(sys.modules); gpumagic.watch(); new = set(sys.modules) - before",
    }
    program = f"""
        import sys, gpumagic, testbed
        {steps[order[0]]}
        {steps[order[1]]}
        assert not new & {{"cupy", "torch", "numba", "triton", "numpy", "cuda.bindings.driver"}}
        assert not testbed.machine.initialized
        import sample_kernels as kernels
        kernels.run(kernels.illegal_address())
        cupy.cuda.Device().synchronize()
    """
    child = run_python(program, child_env(), check=False)
    assert child.stderr.startswith("CUDARuntimeError: illegal memory access"), child.stderr
    assert "sample_kernels.py, line" in child.stderr and "Traceback" not in child.stderr


@pytest.mark.unforked
@pytest.mark.gpus(1)
def test_importing_gpumagic_alone_intercepts_nothing(child_env):
    program = (
        "import cupy, gpumagic; gpumagic.device; assert cupy.RawKernel is cupy._core.RawKernel"
    )
    run_python(program, child_env())


def test_a_version_that_lacks_a_seam_goes_unwatched_with_one_notice(cp, monkeypatch, capsys):
    monkeypatch.delattr(cp, "RawKernel")
    shell = Shell()
    shell.ok("%reload_ext gpumagic")
    assert capsys.readouterr().err.count("CuPy cannot be watched") == 1


def test_without_cuda_bindings_calls_run_unwatched_with_one_notice(cp, child_env):
    program = """
        import sys, cupy, gpumagic, sample_kernels as kernels
        sys.modules["cuda.bindings.driver"] = None
        gpumagic.watch()
        for _ in range(3):
            kernels.run(kernels.noop())
    """
    assert run_python(program, child_env()).stderr.count("calls are not watched") == 1


def test_the_classes_themselves_pickle_mix_and_fail_as_before(cp):
    plain = pickle.dumps(kernels.unwatched(kernels.noop("same")))
    gm.watch()
    assert pickle.dumps(cp.RawKernel(kernels.noop("same").code, "same")) == plain
    assert pickle.loads(pickle.dumps(cp.RawKernel)) is cp.RawKernel

    class Mine(cp.RawKernel, abc.ABC):
        pass

    assert type(cloudpickle.loads(cloudpickle.dumps(Mine("", "k")))).__name__ == "Mine"
    with pytest.raises(TypeError) as refused:
        cp.ElementwiseKernel("T x")
    assert not any("libraries" in str(entry.path) for entry in refused.traceback)


def test_autoreload_updates_an_instance_of_a_kernels_subclass(cp, tmp_path, monkeypatch):
    def write(value):
        (file := tmp_path / "mine.py").write_text(
            f"import cupy\nclass Mine(cupy.RawKernel):\n    value = lambda self: {value}\n"
            f"kernel = Mine('', 'k')\ndef later(): return {value}\n"
        )
        os.utime(file, (time.time() + 5 * value,) * 2)

    monkeypatch.syspath_prepend(tmp_path)
    write(1)
    shell = Shell("%load_ext autoreload\n%autoreload 2")
    shell.ok("import mine; later, kernel = mine.later, mine.kernel")
    write(2)
    assert shell.ok("later(), kernel.value(), type(kernel) is mine.Mine") == (2, 2, True)
