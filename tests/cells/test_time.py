"""`--time`: the span, who set the pace, and the memory."""

import pytest

from shells import KERNELS, Shell


@pytest.fixture
def timed(cp, capsys):
    shell = Shell(f"{KERNELS}import time\nslow = kernels.spin(300); slow.compile(); ok(*G)")

    def run(body):
        capsys.readouterr()
        shell.ok(f"%%device 0 --time\n{body}")
        return capsys.readouterr().out

    return run


def test_a_starved_gpu_is_not_called_busy(timed):
    said = timed("time.sleep(1.1); ok(*G)")
    assert said.startswith("GPU span: ") and "the GPU waited for the CPU" in said


def test_a_backlog_means_that_the_gpu_set_the_pace(timed):
    assert "the CPU waited for the GPU" in timed("for _ in range(3): slow(*G)")


def test_a_host_that_waits_for_a_busy_gpu_is_not_blamed(timed, machine):
    machine.gpus[0].utilization = 97
    body = "for _ in range(4): slow(*G); cp.cuda.Device().synchronize()"
    assert "the CPU waited for the GPU" in timed(body)


def test_net_memory_is_given_and_cupys_unknown_peak_is_left_out(timed):
    assert timed("x = cp.empty(2**23, 'b'); cp.empty(2**25, 'b'); pass").endswith(
        "memory: +8.0 MiB\n"
    )
    assert timed("del x").endswith("GPU memory: -8.0 MiB\n")


def test_a_short_backlog_after_a_long_pause_does_not_blame_the_gpu(timed):
    assert "the GPU waited for the CPU" in timed("time.sleep(1.1); slow(*G)")


def test_work_on_another_stream_is_not_taken_for_a_slow_host(timed):
    said = timed("s = cp.cuda.Stream(non_blocking=True)\nwith s:\n    for _ in range(3): slow(*G)")
    assert "other streams worked until" in said and "pace" not in said
