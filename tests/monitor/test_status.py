"""The snapshot, and what its text and HTML say."""

import dataclasses
import json
from html import escape

import pytest

import gpumagic
import sample_kernels as kernels
from gpumagic.monitor.views import ErrorView
from shells import KERNELS, Shell

MARKUP = "<script>alert('x')</script>"


def fail(text):
    raise ValueError(text)


def record_a_failure(text, stream="loader"):
    with (
        pytest.raises(gpumagic.LaunchError),
        gpumagic.device("cpu", stream=stream),
        gpumagic.annotate("batch 12"),
    ):
        gpumagic.launch(fail, text)


def both_views(shown):
    return repr(shown), shown._repr_html_()


def test_status_reads_each_gpu_without_starting_cuda(machine):
    machine.gpus[2].used, machine.gpus[2].utilization = 4 << 30, 37
    status = gpumagic.status()
    assert [gpu.utilization for gpu in status.gpus] == [0, 0, 37, 0]
    assert (status.gpus[2].memory_used, status.gpus[2].memory_total) == (4 << 30, 16 << 30)
    for view in both_views(status):
        assert "4.0 / 16.0 GiB" in view
        assert "37%" in view
    assert not machine.initialized


@pytest.mark.gpus(2)
def test_ordinals_are_unknown_until_cuda_starts(machine):
    before = gpumagic.status()
    assert [gpu.ordinal for gpu in before.gpus] == [None] * 4
    titles = [line.split()[0] for line in repr(before).splitlines() if "(NVML" in line]
    assert f"%%device {titles[0]}" in repr(before)
    with gpumagic.device(titles[1]):
        after = gpumagic.status()
    assert [gpu.ordinal for gpu in after.gpus] == [0, 1, 2, 3]
    assert after.device == gpumagic.Device("cuda:1")
    assert repr(after).count("(current)") == 1
    assert "cuda:1 (current)" in repr(after)


def test_the_nvml_index_shows_only_where_it_differs(machine, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    status = gpumagic.status()
    assert [(gpu.ordinal, gpu.nvml_index) for gpu in status.gpus] == [(0, 3), (1, 1)]
    for view in both_views(status):
        assert "NVML 3" in view
        assert "NVML 1" not in view


@pytest.mark.parametrize(
    ("lacking", "cells"),
    [
        ("Memory", "n/a 0% 40 °C 70 W"),
        ("Utilization", "0.0 / 16.0 GiB n/a 40 °C 70 W"),
        ("Temperature", "0.0 / 16.0 GiB 0% n/a 70 W"),
        ("Power", "0.0 / 16.0 GiB 0% 40 °C n/a"),
    ],
)
def test_a_missing_reading_is_na_and_the_rest_stays(machine, lacking, cells):
    machine.nvml_unsupported.add(lacking)
    rows = [" ".join(line.split()) for line in repr(gpumagic.status()).splitlines()]
    assert sum(row.endswith(cells) for row in rows) == 4


def test_the_drivers_reserve_is_not_counted_as_used(machine):
    machine.gpus[0].reserved, machine.gpus[0].used = 900 << 20, 1 << 30
    assert gpumagic.status().gpus[0].memory_used == 1 << 30


@pytest.mark.parametrize("old", ["driver", "pynvml"])
def test_without_the_second_memory_call_the_first_is_used(machine, monkeypatch, old):
    if old == "driver":
        machine.nvml_unsupported.add("MemoryInfo_v2")
    else:
        monkeypatch.delattr("pynvml.nvmlMemory_v2")
    machine.gpus[0].reserved, machine.gpus[0].used = 900 << 20, 100 << 20
    assert gpumagic.status().gpus[0].memory_used == 1000 << 20


def test_a_name_that_is_no_text_is_na_and_the_rest_stays(machine):
    machine.gpus[1].garbled_name = True
    status = gpumagic.status()
    assert [gpu.name for gpu in status.gpus[:2]] == ["Simulated GPU", None]
    assert "n/a (NVML 1) 0.0 / 16.0 GiB" in " ".join(repr(status).split())


def test_a_reading_that_pynvml_lacks_is_na(machine, monkeypatch):
    monkeypatch.delattr("pynvml.nvmlDeviceGetTemperature")
    gpu = gpumagic.status().gpus[0]
    assert (gpu.temperature, gpu.utilization) == (None, 0)


def test_no_visible_gpu_is_said(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status = gpumagic.status()
    assert (status.device, status.gpus) == (gpumagic.Device("cpu:0"), ())
    assert all("No GPU found" in view and "GPU fails" in view for view in both_views(status))
    monkeypatch.setenv("GPUMAGIC_FALLBACK", "cpu")
    assert "No GPU found. A cell that names one runs on the CPU" in repr(gpumagic.status())


def test_a_stream_is_busy_inside_its_guard_and_a_snapshot_never_changes():
    with gpumagic.device("cpu:2", stream="work"):
        inside = gpumagic.status()
    for status, busy in ((inside, True), (gpumagic.status(), False)):
        entry = {"name": "work", "device": "cpu:2", "priority": 0, "busy": busy}
        assert any(entry.items() <= each.items() for each in status.to_dict()["streams"])
    with pytest.raises(dataclasses.FrozenInstanceError):
        inside.device = None


def test_to_dict_is_json_with_an_error_in_it():
    record_a_failure("no such file")
    plain = gpumagic.status().to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert plain["error"]["messages"] == gpumagic.last_error().messages
    assert (plain["error"]["device"], plain["error"]["stream"]) == ("cpu:0", "loader")


def test_views_show_the_whole_message_stack():
    record_a_failure("no such file")
    record = gpumagic.last_error()
    assert "batch 12" in record.messages
    for shown in (gpumagic.status(), ErrorView(record)):
        text, html = both_views(shown)
        assert str(record) in text
        assert escape(str(record)) in html
        assert "no restart needed" in text


def test_a_fatal_fault_asks_for_a_restart(cp):
    with pytest.raises(gpumagic.LaunchError), gpumagic.device(0, stream="s"):
        kernels.run(kernels.illegal_address())
    status = gpumagic.status()
    assert status.error.code == 700
    assert not any(stream.busy for stream in status.streams)
    assert all("(restart needed)" in view for view in both_views(status))


def test_markup_in_a_message_or_a_name_is_escaped():
    record_a_failure(MARKUP, stream=MARKUP)
    for shown in (gpumagic.status(), ErrorView(gpumagic.last_error())):
        assert escape(MARKUP) in shown._repr_html_()
        assert "<script" not in shown._repr_html_()


def test_the_lack_of_an_error_is_said():
    assert all("No error" in view for view in both_views(ErrorView(None)))


def test_a_huge_message_is_cut_in_the_views_and_whole_in_the_record():
    record_a_failure("x" * 100_000)
    assert all(len(view) < 6000 for view in both_views(gpumagic.status()))
    assert "x" * 100_000 in str(gpumagic.last_error())


def test_a_deep_stack_is_shown_whole(cp):
    def descend(depth):
        return descend(depth - 1) if depth else kernels.run(kernels.illegal_address())

    with pytest.raises(gpumagic.LaunchError) as raised, gpumagic.device(0):
        descend(20)
    assert "more frames" in str(raised.value)
    assert repr(gpumagic.status()).count("in descend,") == 21


@pytest.mark.parametrize("later", ["pass", "%%device cpu\ngm.launch(int, 'x')"])
@pytest.mark.parametrize("command", ["%gpu", "%gpu error"])
def test_a_cleared_fatal_error_still_asks_for_a_restart(cp, command, later, capsys):
    shell = Shell(KERNELS)
    shell.fails("%%device 0\nbad(*G)")
    shell.ok("%gpu error clear")
    shell.run(later)
    capsys.readouterr()
    shell.ok(command)
    shown = capsys.readouterr().out
    assert "CUDA needs a restart" in shown and "no restart" not in shown


def test_a_watched_calls_stream_is_listed_first_by_name_with_its_line(cp, machine):
    shell = Shell(f"{KERNELS}slow = kernels.spin(60_000); slow.compile(); ok(*G)")
    shell.ok("side = cp.cuda.Stream(non_blocking=True, priority=-1)\ndef step():\n    slow(*G)")
    shell.ok("with side:\n    step(); side.done")
    first, second = gpumagic.status().streams
    assert (first.name, first.busy, first.priority, second.name) == ("side", True, -1, "default")
    assert first.work == "in step, In[2], line 3: slow(*G)"


def test_streams_that_have_no_name_do_not_pile_up(cp):
    Shell(KERNELS).ok(
        "kept = [cp.cuda.Stream() for _ in range(30)]\nfor s in kept:\n    with s: ok(*G)\n"
        "del s; cp.cuda.Device().synchronize()"
    )
    assert len(gpumagic.status().streams) == 8


def test_the_hint_before_cuda_starts_is_the_gpu_that_auto_takes(machine):
    for gpu, used in zip(machine.gpus, [9, 5, 1, 3], strict=True):
        gpu.used = used << 30
    example = repr(gpumagic.status()).partition("as in %%device ")[2].split()[0]
    with gpumagic.device(example):
        hinted = gpumagic.current_device()
    with gpumagic.device("auto"):
        assert gpumagic.current_device() == hinted == gpumagic.Device("cuda:2")


def test_a_table_says_when_it_was_true():
    status = dataclasses.replace(gpumagic.status(), time=200 * 86400.0)
    assert "as of 1970-07-" in status._repr_html_()
