"""The stand-in driver carries PyTorch, Triton and kernels with arguments, as its docstring says."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from cuda.bindings import driver, nvrtc
from torch import nn
from torch.nn import functional

import stand_in

pytestmark = [pytest.mark.gpus(1), pytest.mark.usefixtures("machine")]


def ones(*shape):
    return torch.ones(shape, device="cuda")


def indices(*shape):
    return torch.zeros(shape, dtype=torch.long, device="cuda")


def test_only_the_chosen_launch_dies(machine, surfacing):
    ones(1)
    machine.plant("FillFunctor", 700, at=3)
    for _ in range(2):
        ones(1).neg()
        torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        ones(1).item()


def test_the_setting_chooses_a_launch_too():
    model = stand_in.Machine(1, {"STAND_IN_FAULTS": "add=700@2,never=710"})
    model.start_runtime()
    errors = []
    for _ in range(2):
        model.launch("add", (1, 1, 1), (1, 1, 1), 0, 0)
        with model.timeline.lock:
            model.timeline.early = True
            model.timeline.drift()
        errors.append(model.timeline.error_of())
    assert (errors, model.faults) == ([0, 700], {"never": 710})


ASSERTS = {
    "vectorized_gather": (lambda: functional.embedding(indices(64), ones(9, 32)), "ind_dim_size"),
    "indexSelectSmall": (lambda: functional.embedding(indices(4), ones(9, 32)), "srcIndex <"),
    "gpu_index_kernel": (lambda: ones(9)[indices(4)], "-sizes[i] <= index"),
    "scatter_gather_internal": (lambda: ones(9).gather(0, indices(4)), "scatter gather kernel"),
    "scatter_fill": (lambda: ones(9).scatter(0, indices(4), 1.0), '&& "index out of bounds"'),
    "nll_loss_forward": (lambda: functional.cross_entropy(ones(4, 9), indices(4)), "n_classes"),
    "nll_loss2d": (lambda: functional.nll_loss(ones(1, 3, 2, 2), indices(1, 2, 2)), "n_classes"),
    "binary_cross": (lambda: functional.binary_cross_entropy(ones(4), ones(4)), "input_val"),
    "EmbeddingBag": (lambda: functional.embedding_bag(indices(2, 2), ones(9, 4)), "numRows"),
    "_assert_async": (lambda: torch.multinomial(ones(9), 1), "probability tensor contains"),
    "sampleMultinomial": (lambda: torch.multinomial(ones(9), 4, True), "cumdist[size - 1]"),
}


@pytest.mark.parametrize("word", ASSERTS)
def test_pytorchs_kernels_print_their_own_asserts(machine, capfd, word):
    operation, text = ASSERTS[word]
    machine.plant(word, 710, at=1)
    with pytest.raises(RuntimeError, match="device-side assert"):
        operation().cpu()
    line = capfd.readouterr().err.splitlines()[0]
    assert "/ATen/native/cuda/" in line
    assert text in line.partition("block: [0,0,0], thread: [0,0,0] Assertion `")[2]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.sin()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(50, 32), nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout()
        )
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        x = Doubled.apply(self.layers(tokens))
        return self.head(torch.bmm((x @ x.mT).softmax(-1), x)).flatten(0, 1)


def lacking(machine):
    return machine.unsupported - {"cuLogsRegisterCallback"}  # PyTorch does without


@pytest.mark.parametrize(
    ("optimizer", "autocast"), [("SGD", None), ("AdamW", torch.float16), ("AdamW", torch.bfloat16)]
)
def test_a_training_step_runs_on_its_stream(machine, optimizer, autocast):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model = Model().cuda()
        stepper = getattr(torch.optim, optimizer)(model.parameters(), lr=0.1)
        with torch.autocast("cuda", autocast, enabled=bool(autocast)):
            loss = functional.cross_entropy(model(indices(4, 8)), indices(32))
        loss.backward()
        stepper.step()
        loss.item()
    names = " ".join(work.name for work in machine.launches)
    for word in (
        "cublasLtMatmul",
        "StridedBatched",
        "sin_kernel",
        "embedding_back",
        "multi_tensor",
    ):
        assert word in names
    assert {work.stream for work in machine.launches} == {stream.cuda_stream}
    assert not lacking(machine)


@pytest.mark.parametrize(("warm", "status"), [(True, "EXECUTION_FAILED"), (False, "NOT_INIT")])
def test_cublas_fails_in_a_dead_context(machine, warm, status):
    machine.quirks.sticky_context_calls = False  # or PyTorch fails before it reaches cuBLAS
    x = ones(8, 8)
    if warm:
        x @ x
    machine.plant("neg_kernel", 700)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x.neg().cpu()
    # From version 2.16, a cold PyTorch meets the fault itself, before it has a handle.
    itself = "" if warm or torch.__version__ < "2.16" else "|illegal memory access"
    with pytest.raises(RuntimeError, match=f"CUBLAS_STATUS_{status}{itself}"):
        x @ x


@triton.jit
def double(x, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(x + offsets, 2 * tl.load(x + offsets))


@triton.jit
def fault_700(x):
    tl.store(x + (1 << 40), 1.0)


def test_triton_launches_by_name_on_pytorchs_stream(machine):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        double[(1,)](x := ones(64), BLOCK=64)
    assert (machine.launches[-1].name, machine.launches[-1].stream) == (
        "double",
        stream.cuda_stream,
    )
    with pytest.raises(ValueError, match="cpu tensor"):
        double[(1,)](torch.ones(64), BLOCK=64)
    assert not lacking(machine)
    fault_700[(1,)](x)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.cuda.synchronize()


def test_tritons_benchmark_runs(machine):
    x = ones(64)
    assert triton.testing.do_bench(lambda: double[(1,)](x, BLOCK=64), warmup=1, rep=5) > 0
    assert not lacking(machine)


def test_a_graph_runs_at_each_replay(machine, surfacing):
    layer, x = nn.Linear(8, 8).cuda(), ones(4, 8)
    layer(x)
    machine.plant("GeluCUDA", 700, at=3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        functional.gelu(layer(x))
    names = [work.name for work in machine.captured if work.kind == "kernel"]
    assert names[0] == "cublasLtMatmul" and "GeluCUDA" in names[1]
    machine.launches.clear()
    for _ in range(2):
        graph.replay()
        torch.cuda.synchronize()
    assert [work.name for work in machine.launches] == 2 * names
    assert not lacking(machine)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()
        torch.cuda.synchronize()


def test_a_wait_ruins_pytorchs_capture():
    x = ones(1)
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.neg().item()


def compiled(source, form):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"]) == (0,)
    image = bytes(getattr(nvrtc, f"nvrtcGet{form}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{form}")(program, image)
    return image


@pytest.mark.parametrize("form", ["CUBIN", "PTX"])
@pytest.mark.parametrize("length", [3, 1000])  # Over 4 KiB, a cubin describes them differently.
def test_parameters_are_read_from_the_loaded_image(cp, form, length):
    source = f"""struct S {{ double x[{length}]; }};
    extern "C" __global__ void k2(int n) {{}}
    extern "C" __global__ void none() {{}}
    extern "C" __global__ void k(char c, float *p, short h, S s, int n) {{}}"""
    cp.cuda.Device(0).use()
    image = compiled(source, form)
    if form == "PTX":  # PyTorch may bring an NVRTC that is newer than the stand-in's driver
        image = re.sub(rb"\.version \S+", b".version 8.1", bytes(image))
    _, module = driver.cuModuleLoadData(image)
    (_, kernel), (_, none) = (driver.cuModuleGetFunction(module, name) for name in (b"k", b"none"))
    found = [driver.cuFuncGetParamInfo(kernel, index)[1:] for index in range(5)]
    assert found == [(0, 1), (8, 8), (16, 2), (24, 8 * length), (24 + 8 * length, 4)]
    assert driver.cuFuncGetParamInfo(kernel, 5)[0] == driver.cuFuncGetParamInfo(none, 0)[0] == 1


def test_fills_and_copies_of_rows_move_bytes(cp):
    array, host = cp.zeros((3, 4), np.uint16), np.zeros((2, 2), np.uint16)
    assert driver.cuMemsetD16(array.data.ptr, 7, 12) == (0,)
    assert driver.cuMemsetD2D16Async(array.data.ptr, 8, 300, 2, 2, 0) == (0,)
    plan, kinds = driver.CUDA_MEMCPY2D(), driver.CUmemorytype
    plan.srcMemoryType, plan.srcDevice = kinds.CU_MEMORYTYPE_DEVICE, array.data.ptr
    plan.dstMemoryType, plan.dstHost = kinds.CU_MEMORYTYPE_HOST, host.ctypes.data
    plan.srcXInBytes, plan.srcY, plan.srcPitch, plan.dstPitch = 2, 1, 8, 4
    plan.WidthInBytes, plan.Height = 4, 2
    assert driver.cuMemcpy2D(plan) == (0,)
    assert host.tolist() == [[300, 7], [7, 7]]
