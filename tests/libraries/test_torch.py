"""PyTorch's CUDA build under the guards. It is imported once, and starts CUDA in each test."""

import gc
import weakref

import pytest
import torch

import gpumagic as gm
import sample_kernels as kernels
import testbed
from gpumagic.libraries import recognise
from notebook import extension_loaded
from shells import KERNELS, Shell

pytestmark = pytest.mark.gpus(1)


@pytest.fixture(params=["started before", "started inside"])
def either_start(request):
    if request.param == "started before":
        torch.cuda.init()


@pytest.fixture
def shell(cp):
    return Shell(KERNELS + "import torch")


def fill():
    return torch.ones(4, device="cuda")


def handle(index=None):
    return torch.cuda.current_stream(index).cuda_stream


def last_place(machine):
    return machine.launches[-1].device, machine.launches[-1].stream


@pytest.mark.gpus(2)
def test_its_work_lands_where_cupys_does(cp, machine, either_start):
    with gm.device(1, stream="s"):
        assert fill().device.index == 1
        kernels.run(kernels.noop())
    place = 1, gm.stream("s", 1).handle
    assert [(work.device, work.stream) for work in machine.launches] == [place, place]
    assert machine.unsupported <= {"cuLogsRegisterCallback"}  # PyTorch does without


@pytest.mark.gpus(3)
def test_it_comes_back_and_leaves_no_context_on_gpu_0(machine, either_start):
    for _ in range(2):
        with gm.device(1, stream="s"):
            fill()
            torch.cuda.set_device(2)
            torch.cuda.set_stream(torch.cuda.Stream())
        assert torch.cuda.current_device() == 0
        assert [handle(index) for index in range(3)] == [0, 0, 0]
        assert machine.contexts == [1, 2]
    fill()
    assert last_place(machine) == (0, 0)


@pytest.mark.gpus(2)
def test_saving_its_streams_creates_no_context(machine):
    torch.cuda.init()
    with gm.device("cpu"):
        pass
    assert machine.contexts == []
    with gm.StreamGuard(gm.stream("s", 1)):
        assert handle() == gm.stream("s", 1).handle
    assert machine.contexts == [1]


def test_a_guard_does_not_start_it():
    with gm.device(0, stream="s"):
        assert torch.zeros(3).device.type == "cpu"
    assert not torch.cuda.is_initialized()


@pytest.mark.gpus(3)
def test_the_users_own_device_and_stream_come_back_after_an_exception():
    own = torch.cuda.Stream(2)
    torch.cuda.set_stream(own)
    with pytest.raises(KeyError), gm.device(2, stream="s"), gm.device(1, stream="t"):
        raise KeyError
    assert (torch.cuda.current_device(), torch.cuda.current_stream()) == (2, own)


@pytest.mark.gpus(3)
def test_after_a_start_in_an_inner_guard_the_outer_one_holds(machine):
    with gm.device(1, stream="outer"):
        with gm.device(2, stream="inner"):
            fill()
        fill()
        assert last_place(machine) == (1, gm.stream("outer", 1).handle)
        assert handle(2) == 0


@pytest.mark.gpus(3)
def test_setting_streams_keeps_a_switch_that_it_has_put_off(machine):
    with torch.cuda.device(1):
        fill()
    streams = [gm.stream("s", 1), gm.stream("s", 2)]
    with gm.MultiStreamGuard(streams):
        assert torch.cuda.current_device() == 0
        assert [handle(1), handle(2)] == [stream.handle for stream in streams]
    assert (torch.cuda.current_device(), handle(1), handle(2)) == (0, 0, 0)
    assert machine.contexts == [1, 2]


@pytest.mark.gpus(2)
def test_a_cpu_guard_puts_back_what_its_body_switched(machine, either_start):
    with gm.device("cpu"):
        torch.cuda.set_stream(torch.cuda.Stream(1))
    assert (torch.cuda.current_device(), handle(1)) == (0, 0)
    assert 0 not in machine.contexts


@pytest.mark.gpus(2)
def test_a_held_device_holds_it_between_cells(shell, machine):
    shell.ok("%device 1 --stream s")
    shell.ok("x = torch.ones(4, device='cuda')")
    held = 1, gm.stream("s", 1).handle
    assert last_place(machine) == (torch.cuda.current_device(), handle()) == held
    shell.ok("%device off")
    assert (torch.cuda.current_device(), handle(1), machine.contexts) == (0, 0, [1])


@pytest.mark.gpus(2)
def test_its_stream_is_a_stream_variable_for_cupy_too(shell, machine):
    shell.ok("s = torch.cuda.Stream(1)")
    shell.ok("%%device --stream s\nok(*G)\nx = torch.ones(4, device='cuda')")
    places = {(work.device, work.stream) for work in machine.launches}
    assert places == {(1, shell.variables["s"].cuda_stream)}


def test_a_stream_lent_by_cupy_outlives_its_variable(cp, machine):
    lent = cp.cuda.Stream()
    pointer, alive = lent.ptr, weakref.ref(lent)
    with gm.device(0, stream=lent):
        tensor = fill()
    assert last_place(machine) == (0, pointer)
    del lent
    gc.collect()
    assert alive() is not None and pointer in machine.streams and tensor.is_cuda


@pytest.mark.gpus(2)
def test_our_stream_works_in_it(machine):
    ours = gm.stream("s", 1)
    with torch.cuda.stream(torch.cuda.ExternalStream(ours.handle, 1)):
        fill()
    assert last_place(machine) == (1, ours.handle)


def test_its_error_keeps_its_type_and_names_the_line(shell, machine, surfacing):
    machine.faults["FillFunctor"] = 700
    shell.ok("host = torch.zeros(2)")
    error = shell.fails(
        "%%device 0 --stream s\nx = torch.empty(4, device='cuda')\nx.fill_(1)\nx.cpu()"
    )
    record = gm.last_error()
    assert isinstance(error, torch.AcceleratorError)
    assert (record.code, record.sticky, record.lines, record.stream) == (700, True, (3, 3), "s")
    (note,) = error.__notes__
    assert "line 3: x.fill_(1)" in note and "Lost with it: x." in note
    assert shell.ok("%%device cpu\nhost.sum().item()") == 0


def test_a_cpu_guard_works_after_a_fault_that_came_before_any_of_its_streams(cp):
    torch.cuda.init()
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError):
        kernels.run(kernels.illegal_address())
        cp.cuda.Device().synchronize()
    with gm.device("cpu:1"):
        assert str(gm.current_device()) == "cpu:1"


def test_running_out_of_memory_is_reported_and_survived():
    with pytest.raises(torch.OutOfMemoryError), gm.device(0):
        torch.empty(1 << 45, device="cuda")
    assert (gm.last_error().code, gm.last_error().sticky) == (2, False)


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("CUDA error: device-side assert triggered\nCUDA kernel errors might be", 710),
        ("CUDA error: operation not supported on global/shared address space", 717),
        ("CUDA driver error: invalid argument", 1),
        ("the loss is out of memory", None),
    ],
)
def test_the_plain_errors_of_older_versions_are_read(message, code):
    assert recognise.cuda_code(RuntimeError(message)) == code


def test_a_cublas_error_counts_only_in_a_dead_context(cp):
    text = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm()`"
    with pytest.raises(RuntimeError), gm.device(0):
        raise RuntimeError(text)
    assert gm.last_error() is None
    with pytest.raises(RuntimeError) as caught, gm.device(0):
        kernels.run(kernels.illegal_address())
        with pytest.raises(torch.AcceleratorError):
            torch.cuda.synchronize()
        raise RuntimeError(text)
    assert caught.value.__notes__[0].startswith("illegal memory access")


def test_telling_a_gpu_tensor_runs_no_code_of_its_subclass():
    class Touchy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **keywords):
            raise AssertionError

    assert recognise.is_gpu_array(fill().as_subclass(Touchy))
    assert not recognise.is_gpu_array(torch.zeros(1).as_subclass(Touchy))


@pytest.mark.gpus(2)
def test_a_build_without_cuda_is_left_alone(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    torch.cuda.init()
    with gm.device(1, stream="s"):
        assert handle() == 0


@pytest.mark.gpus(2)
@pytest.mark.unforked
def test_a_first_import_inside_a_kernels_cell_is_steered(child_env):
    place = "torch.cuda.current_device(), torch.cuda.current_stream(1).cuda_stream"
    with extension_loaded(child_env()) as notebook:
        result = notebook.run(
            f"%%device 1 --stream s\nimport torch\ntorch.ones(4, device='cuda')\ninside = {place}"
        )
        assert result.ok, result.text
        assert notebook.eval("inside") == (1, notebook.eval("gpumagic.stream('s', 1).handle"))
        assert notebook.eval(place) == (0, 0)
        assert not notebook.eval("torch._C._cuda_hasPrimaryContext(0)")


@pytest.mark.gpus(2)
def test_its_default_stream_belongs_to_its_own_device():
    assert gm.stream(torch.cuda.default_stream(1)).device == gm.Device("cuda:1")


def test_with_no_stream_named_cupy_joins_its_current_one(cp):
    with torch.cuda.stream(theirs := torch.cuda.Stream()), gm.device(0):
        assert cp.cuda.get_current_stream().ptr == theirs.cuda_stream
    assert cp.cuda.get_current_stream().ptr == 0


def test_its_tensors_gradients_and_cache_are_listed_and_freed(shell, capsys):
    shell.ok("""
w = torch.empty(2**22, device="cuda", requires_grad=True)
w.grad = torch.empty_like(w)
shared = cp.asarray(w.detach()[8:])
torch.empty(2**24, device="cuda");
""")
    shell.ok("%gpu memory")
    rows = [line.split(maxsplit=3) for line in capsys.readouterr().out.splitlines()]
    assert rows[0] == ["64.0", "MiB", "cuda:0", "PyTorch's cache  (no variable)"]
    assert rows[1] == ["32.0", "MiB", "cuda:0", "w"]
    shell.ok("%gpu free")
    assert "64.0 MiB came back" in capsys.readouterr().out


PLUGGED = """
#include <stdlib.h>
void *take(long size, int device, void *stream) { return malloc(size); }
void give(void *memory, long size, int device, void *stream) { free(memory); }
"""


def test_an_allocator_without_statistics_replaces_no_error(shell, machine, capsys):
    path = testbed.native.build("libplugged.so", PLUGGED)
    memory = torch.cuda.memory
    memory.change_current_allocator(memory.CUDAPluggableAllocator(path, "take", "give"))
    shell.ok("torch.cuda.init(); x = cp.empty(1 << 22, 'b')")
    with pytest.raises(RuntimeError):
        torch.cuda.memory_allocated(0)
    assert isinstance(shell.fails("%%device 0\ncp.empty(1 << 42, 'b')"), MemoryError)
    assert "x (4.0 MiB)" in str(gm.last_error())
    shell.ok("%gpu memory\n%gpu free")


@pytest.mark.gpus(2)
@pytest.mark.parametrize("survive", [False, True])
@pytest.mark.skipif(torch.__version__ < "2.12", reason="on such a driver PyTorch itself aborts")
def test_the_host_can_be_saved_when_dead_contexts_answer_nothing(shell, machine, survive):
    machine.quirks.sticky_context_calls, machine.quirks.others_survive = True, survive
    machine.faults["FillFunctor"] = 700
    shell.ok("x = torch.empty(4, device='cuda:0'); host = torch.ones(2)")
    error = shell.fails("%%device 1 --stream s\ntorch.ones(4, device='cuda').cpu()")
    assert len(error.__notes__) == 1
    assert shell.ok("%%device cpu\nhost.sum().item()") == 2
