"""The hook in PyTorch's dispatcher leaves CPU tensors and other packages' kernels alone."""

import gc
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch

import gpumagic as gm
from gpumagic.watching import budget
from shells import Shell

pytestmark = [pytest.mark.gpus(1), pytest.mark.filterwarnings("ignore:(?s).*Overriding")]
SETUP = "import torch\nx, i = torch.ones(9, 4).cuda(), torch.zeros(2, dtype=torch.long).cuda()"
at_the_cuda_key = pytest.mark.needs("torch", "2.9")


def is_hooked():
    table = torch._C._dispatch_dump("aten::index_select")
    return "gpumagic" in table or "BackendSelect" in table


def own_frames(work):
    seen, package = [], str(Path(gm.__file__).parent)
    sys.setprofile(lambda frame, *_: seen.append(frame.f_code.co_filename))
    work()
    sys.setprofile(None)
    return [file for file in seen if file.startswith(package)]


@at_the_cuda_key
def test_no_frame_of_ours_runs_for_a_cpu_tensor():
    with warnings.catch_warnings(action="error"):
        shell = Shell(SETUP)
    x, i = torch.ones(9, 4), torch.zeros(2, dtype=torch.long)
    assert not own_frames(lambda: (x[i], torch.embedding(x, i), x.index_put((i,), x[0])))
    assert own_frames(lambda: shell.variables["x"][i])


if hasattr(torch.Tensor, "refine_names"):  # PyTorch 2.14 has dropped them

    @pytest.mark.filterwarnings("ignore:Named tensors")
    @pytest.mark.parametrize("device", ["cpu", "cuda"])
    def test_named_tensors_work(device):
        Shell(SETUP)
        x = torch.ones(3, 4, names=("row", "column"), device=device)
        assert x.index_fill_("row", torch.tensor([0]).to(device), 2).names == x.names
        assert x.bernoulli_(x.clone().fill_(1)).names == x.names
        assert torch.bernoulli(x, out=torch.empty(0, device=device)).names == x.names


def test_indexing_works_where_a_mode_is_bypassed(computing):
    from torch.utils.flop_counter import FlopCounterMode

    x = Shell(SETUP).variables["x"]
    with FlopCounterMode(display=False), torch._C._DisableTorchDispatch():
        assert x[x > 0].sum().item() == 36


class Package:
    """Another package, which overrides index_select and calls the kernel that was there."""

    def __init__(self, chains=True):
        self.calls = 0
        below = torch.library.get_kernel("aten::index_select", "CUDA")

        def kernel(keys, x, dim, index):
            self.calls += 1
            return below.call_boxed(keys, x, dim, index) if chains else x

        self.library = torch.library.Library("aten", "IMPL")
        self.library.impl("index_select", kernel, "CUDA", with_keyset=True, allow_override=True)


@at_the_cuda_key
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("chains", [True, False])
@pytest.mark.parametrize("leaves_first", ["gpumagic", "package"])
def test_another_packages_kernel_still_runs(order, chains, leaves_first):
    package = Package(chains) if order == "before" else None
    shell = Shell(SETUP)
    package = package or Package(chains)
    shell.ok("x.index_select(0, i);")
    assert package.calls == 1
    refused = shell.fails("%%device 0 --check\nx.index_select(0, torch.tensor([9]).cuda())")
    assert isinstance(refused, gm.BoundsError)
    if leaves_first == "package":
        package.library._destroy()
    else:
        shell.ok("%unload_ext gpumagic")
    shell.ok("x.index_select(0, i);")
    assert package.calls == (1 if leaves_first == "package" else 2)


@at_the_cuda_key
def test_packages_may_leave_from_under_and_between_our_kernels():
    first = Package(chains=False)
    shell = Shell(SETUP)
    second = Package(chains=False)
    for leaving in (None, first, second):
        if leaving:
            leaving.library._destroy()
        rows = shell.ok("len(x.index_select(0, i))")
    assert rows == 2 and (first.calls, second.calls) == (0, 2)


@at_the_cuda_key
def test_a_covered_hook_goes_once_it_is_uncovered():
    shell, package = Shell(SETUP), Package()
    shell.ok("%config GPUMagic.watch = False")
    package.library._destroy()
    shell.ok("pass")
    assert not is_hooked()


@at_the_cuda_key
@pytest.mark.parametrize("key", ["CUDA", "BackendSelect"])
def test_with_watching_off_the_hook_is_in_only_for_guards_and_checks(monkeypatch, key):
    if key == "BackendSelect":
        monkeypatch.delattr(torch.library, "get_kernel")  # as before PyTorch 2.9
    shell = Shell(f"%config GPUMagic.watch = True\n{SETUP}")
    shell.variables["is_hooked"] = is_hooked
    assert f"{key}: registered at {Path(gm.__file__).parent}" in torch._C._dispatch_dump(
        "aten::index_select"
    )
    shell.ok("%config GPUMagic.watch = False")
    assert not is_hooked() and shell.ok("%%device 0\nis_hooked()") and not is_hooked()
    shell.ok("%config GPUMagic.check = True")
    assert isinstance(shell.fails("x[torch.tensor([9]).cuda()]"), gm.BoundsError)
    shell.ok("%config GPUMagic.check = False")
    assert not is_hooked()
    assert shell.ok("%config GPUMagic.watch = True\nis_hooked()")


def test_nothing_is_hooked_before_cuda_starts_or_after_unloading():
    from torch._dynamo import trace_rules

    skipped = trace_rules.SKIP_DIRS[:], trace_rules.SKIP_DIRS_RE.pattern
    shell = Shell()
    assert not is_hooked() and not torch.cuda.is_initialized()
    shell.ok(SETUP)
    assert is_hooked() and skipped[0] != trace_rules.SKIP_DIRS
    shell.ok("%unload_ext gpumagic")
    assert not is_hooked() and skipped == (trace_rules.SKIP_DIRS, trace_rules.SKIP_DIRS_RE.pattern)


def test_beyond_the_budget_an_embedding_keeps_its_cause_and_advice(machine, monkeypatch):
    monkeypatch.setattr(budget, "EXACT_CALLS", 10)
    monkeypatch.setattr(budget, "_TIME_PER_MARK_TIME", 1e9)
    shell = Shell(SETUP)
    machine.plant("indexSelectSmallIndex", 710, at=30)
    shell.fails("for _ in range(50): torch.embedding(x, i)\ntorch.cuda.synchronize()")
    assert "help: an index was outside the table." in gm.last_error().notes
    assert "%gpu check on names the bad value" in str(gm.last_error())
    assert "--isolate" not in str(gm.last_error())


@pytest.fixture
def before_2_9(monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel", raising=False)


@pytest.mark.parametrize(
    "request_for_it",
    [
        "%%device 0",
        "%config GPUMagic.watch = True",
        "%config GPUMagic.check = True",
        "import gpumagic; gpumagic.watch()",
    ],
)
def test_before_2_9_the_hook_must_be_asked_for(before_2_9, request_for_it):
    shell = Shell(SETUP)
    shell.variables["is_hooked"] = is_hooked
    x, i = torch.ones(9, 4), torch.zeros(2, dtype=torch.long)
    assert not is_hooked() and not own_frames(lambda: x[i])
    assert shell.ok(f"{request_for_it}\nis_hooked()")


def test_before_2_9_a_profiles_setting_asks_for_it_too(before_2_9):
    shell = Shell(SETUP)
    shell.ok("%unload_ext gpumagic")
    shell.ipython.config.GPUMagic.watch = True
    shell.ok("%load_ext gpumagic")
    assert is_hooked()


def test_before_2_9_a_report_says_how_to_watch(before_2_9, plant):
    shell = Shell(SETUP)
    plant("indexSelect", 710, at=1)
    shell.fails("x.index_select(0, torch.tensor([9]).cuda()).cpu()")
    assert "%load_ext alone does not watch PyTorch before version 2.9" in str(gm.last_error())


def test_an_output_that_a_hook_replaces_is_freed():
    gm.watch()
    net, rows = torch.nn.Embedding(10, 4, device="cuda"), torch.tensor([0, 1]).cuda()
    outputs, alive = [], []
    net.register_forward_hook(lambda _, __, out: outputs.append(weakref.ref(out)) or out[rows])
    net.register_forward_hook(lambda *_: alive.append(outputs[0]() is not None))
    with torch.no_grad():
        net(rows)
    assert alive == [False]


@pytest.mark.parametrize("check", [False, True])
def test_no_code_of_a_tensors_subclass_runs(check):
    asked = []

    def spy(name):
        return property(lambda self: asked.append(name) or getattr(super(Own, self), name))

    names = "shape", "stride", "dim", "numel", "dtype", "get_device", "is_contiguous", "data_ptr"
    Own = type("Own", (torch.Tensor,), {name: spy(name) for name in names})
    x, i = (each.cuda().as_subclass(Own) for each in (torch.ones(9, 4), torch.tensor([[0, 1]])))
    gm.watch(check=check)
    torch.embedding(x, i), x[i], x.gather(0, i)
    assert not asked
    if check:
        with pytest.raises(gm.BoundsError):
            torch.embedding(x, torch.tensor([9]).cuda().as_subclass(Own))


def test_reloading_makes_no_more_kernels():
    def count():
        gc.collect()
        return sum(type(each).__name__ == "_Overload" for each in gc.get_objects())

    shell = Shell(f"%config GPUMagic.watch = True\n{SETUP}")
    shell.ipython.config.GPUMagic.watch = True
    before = count()
    for _ in range(3):
        shell.ok("%reload_ext gpumagic")
    assert before and count() == before and is_hooked()
