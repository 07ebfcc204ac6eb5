"""An error gets its report whichever class it comes in, and only a GPU's answer proves a death."""

import os

import pytest

import gpumagic as gm
from shells import KERNELS, Shell

WORDS = "an illegal memory access was encountered"
FAULTS = {
    "DataParallel": f"RuntimeError('Caught RuntimeError in replica 0.\\nCUDA error: {WORDS}')",
    "TorchScript": f"Own('The following operation failed.\\nRuntimeError: CUDA error: {WORDS}')",
    "Thrust": f"RuntimeError('reduce failed to synchronize: cudaErrorIllegalAddress: {WORDS}')",
    "PyCUDA": f"Own('cuCtxSynchronize failed: {WORDS}')",
    "a group": f"ExceptionGroup('tasks', [KeyError(), Own('CUDA error: {WORDS}')])",
}
HEADERS = pytest.mark.parametrize("header", ["", "%%device 0\n"])


@pytest.fixture
def shell(cp):
    made = Shell("class Own(Exception): pass\nimport time\n%xmode plain")
    made.ok(f"{KERNELS}ok(*G)")
    return made


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


@HEADERS
@pytest.mark.parametrize("raised", FAULTS.values(), ids=FAULTS)
def test_a_fault_in_another_class_gets_the_report(shell, machine, capsys, raised, header):
    machine.early = True
    shell.fails(f"{header}bad(*G)\ntime.sleep(0.05)\nraise {raised}")
    record, shown = gm.last_error(), "".join(capsys.readouterr())
    assert (record.kernel, record.sticky) == ("fault_700", True)
    assert shown.count("while running kernel fault_700") == 1 and "restarts" in shown


@pytest.mark.parametrize("raised", FAULTS.values(), ids=FAULTS)
def test_words_alone_prove_no_death(shell, capsys, raised):
    assert not notes(shell.fails(f"raise {raised}")) and gm.last_error() is None
    assert "Traceback" in "".join(capsys.readouterr())


def test_an_unrelated_exception_keeps_its_traceback_above_the_report(shell, machine, capsys):
    machine.early = True
    shell.fails("bad(*G)\ntime.sleep(0.05)\n{}['key']")
    above, beneath = capsys.readouterr().out.split("perhaps unrelated")
    assert "Traceback" in above and "KeyError" in above and "kernel fault_700" in beneath
    assert not notes(shell.fails("{}['key']"))


def test_the_gpu_is_asked_once_without_a_wait_and_not_in_a_capture(shell, machine):
    machine.calls.clear()
    shell.fails("1 / 0")
    assert machine.calls["cuStreamQuery"] == 1 and not any("Synch" in n for n in machine.calls)
    shell.ok("s = cp.cuda.Stream(non_blocking=True)\ns.begin_capture()")
    machine.calls.clear()
    shell.fails("1 / 0")
    assert not machine.calls["cuStreamQuery"]
    shell.ok("graph = s.end_capture()")


def test_a_forked_child_is_not_asked(shell, machine):
    from gpumagic.faults import uncaught

    machine.calls.clear()
    if not (child := os.fork()):
        uncaught.screen_for(KeyError())
        os._exit(machine.calls.total())
    assert os.waitpid(child, 0)[1] == 0


CAUSES = {
    "fork": ("RuntimeError('Cannot re-initialize CUDA in forked subprocess')", "started in In[2]"),
    "too new": ("cp.cuda.driver.CUDADriverError(222)", "the driver reads PTX up to CUDA"),
    "RMM's pool": ("MemoryError('std::bad_alloc: out_of_memory: RMM failure at:')", "cuda:0 has "),
    "RMM": (
        "MemoryError('std::bad_alloc: out_of_memory: CUDA error at: /rmm/resource.hpp:62')",
        "cuda:0 has ",
    ),
}
WRAPPINGS = [
    "raise {}",
    "raise RuntimeError('the launcher failed') from {}",
    "try: raise {}\nexcept Exception: raise Own('[222] linking failed')",
    "raise ExceptionGroup('tasks', [{}])",
]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize(("cause", "said"), CAUSES.values(), ids=CAUSES)
def test_an_everyday_error_is_explained_through_whatever_wraps_it(shell, cause, said, wrapping):
    told = notes(shell.fails(wrapping.format(cause)))
    assert told.count(said) == 1, told
    assert gm.last_error() is None or not gm.last_error().sticky


def test_an_assertion_that_quotes_cuda_gets_no_report(shell):
    assert not notes(shell.fails("assert False, 'expected CUDA out of memory in the log'"))


def test_too_much_shared_memory_in_cuda_c_gets_the_limit(shell):
    code = 'extern "C" __global__ void k(int* x) { __shared__ int s[80000]; s[*x] = 1; *x = s[1]; }'
    told = notes(shell.fails(f"cp.RawKernel({code!r}, 'k')((1,), (1,), (cp.zeros(1, 'i'),))"))
    assert (
        "kernel k declares 320,000 bytes of shared memory, but a block may declare 49,152" in told
    )
