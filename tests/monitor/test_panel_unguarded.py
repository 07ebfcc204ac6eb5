"""In a real JupyterLab with 8 GPUs, the panel is true of cells that have no header."""

import re

import pytest
from test_panel_truth import SETUP

from lab import running_lab, whats_missing

pytestmark = pytest.mark.unforked

COUNT_MESSAGES = """\
import collections
sent, send = collections.Counter(), gm.Dashboard._send
def counted(panel, *args, **kwargs):
    sent[id(panel)] += 1
    return send(panel, *args, **kwargs)
gm.Dashboard._send = counted"""
RUN_AGAIN = """async (times) => {
    const notebook = jupyterapp.shell.currentWidget.content;
    notebook.activeCellIndex = notebook.widgets.length - 2;
    while (times--) await jupyterapp.commands.execute("notebook:run-cell");
}"""


@pytest.fixture(scope="module")
def lab(child_env, pytestconfig):
    if reason := whats_missing() or (pytestconfig.getoption("--gpu") and "needs the simulator"):
        pytest.skip(reason)
    with running_lab(child_env(gpus=8, early=True)) as lab:
        yield lab


@pytest.fixture(scope="module")
def tab(lab):
    """Its tests follow one kernel, whose CUDA the last of them ends."""
    with lab.notebook(height=5000) as tab:
        tab.run(SETUP)
        yield tab


@pytest.fixture
def panel(tab):
    return tab.page.locator(".gpumagic-panel").first


def test_work_with_no_header_has_a_bar_and_a_cell_behind_it_waits(lab, tab, panel):
    tab.run("slow = kernels.spin(5000); slow.compile(); ok(*G)")
    tab.run("slow(*G)")
    tab.run("%%device 0 --stream s --async\nok(*G)")
    panel.locator(".gpumagic-stream", has_text="waiting").wait_for()
    assert panel.locator(".gpumagic-bar.gpumagic-running").count() == 1
    assert "In[3]" in panel.locator(".gpumagic-bar.gpumagic-running").get_attribute("title")
    panel.locator(".gpumagic-bar.gpumagic-running").wait_for(state="detached")


def test_the_streams_come_before_the_cards_and_unused_gpus_are_folded(panel):
    cards = panel.locator(".gpumagic-gpu:visible")
    assert cards.count() == 1
    assert panel.locator(".gpumagic-stream").first.bounding_box()["y"] < cards.bounding_box()["y"]
    panel.get_by_text("7 more, which this notebook is not using").click()
    assert cards.count() == 8


def test_a_cell_with_no_header_waits_behind_other_work_and_sync_keeps_the_panel_live(tab, panel):
    # Shorter than the work, as the real lease is for a long cell. Silence shows after 6 s.
    tab.run("from gpumagic.panel import viewers\nlong = kernels.spin(11_000); long.compile()")
    tab.run("%%device 0 --stream s --async\nlong(*G)")
    tab.run("ok(*G); viewers.LEASE = 2")
    panel.locator(".gpumagic-stream.gpumagic-waiting", has_text="ok(*G)").wait_for()
    panel.get_by_role("button", name="Sync").click()
    panel.get_by_text("Sync is waiting for the GPU").wait_for()
    while not panel.get_by_text("All queued work has ended.").count():
        assert "No word" not in panel.inner_text()
        tab.page.wait_for_timeout(100)
    tab.run("viewers.LEASE = 30")


OUTCOMES = {
    "ok((1,), (4096,), ())": "failed",
    "%gpu check on\nok((1,), (4096,), ())": "failed",
    "overrun((1,), (9,), (cp.zeros(8, 'f'),))": "failed",
    "%gpu check off\nok(*G); 1 / 0": "stopped",
    "try: ok((1,), (4096,), ())\nexcept Exception: pass": "done",
}


def bar_of(tab, panel, cell):
    tab.run(cell)
    prompt = tab.page.locator(".jp-InputPrompt", has_text=re.compile(r"\d")).last.inner_text()
    return panel.locator(f'.gpumagic-bar[title^="In{prompt.rstrip(":")}"]:not(.gpumagic-running)')


def test_each_outcome_is_drawn_alike_with_a_header_and_without(tab, panel):
    source = 'extern "C" __global__ void k(float* x) { x[threadIdx.x] = 1; }'
    tab.run(f"overrun = cp.RawKernel({source!r}, 'k')")
    for body, style in OUTCOMES.items():
        for header in ("", "%%device 0\n"):
            bar = bar_of(tab, panel, header + body)
            bar.and_(panel.locator(f".gpumagic-{style}")).wait_for()


def test_after_a_long_loop_work_on_another_gpu_has_its_row_and_its_bar(lab, tab, panel):
    tab.run("with cp.cuda.Device(1): ok(*G); slow.compile()")
    tab.start("for _ in range(1100): ok(*G)\nwith cp.cuda.Device(1): slow(*G)\nheld('looped')")
    try:
        row = panel.locator(".gpumagic-stream.gpumagic-busy", has_text="cuda:1")
        row.locator(".gpumagic-work", has_text="slow(*G)").wait_for()
        row.locator(".gpumagic-bar.gpumagic-running").wait_for()
    finally:
        (lab.directory / "looped").touch()
    tab.run("%gpu sync")


def test_a_long_error_folds_to_its_headline_beside_other_work(lab, tab, panel):
    tab.run("def f(n):\n    return f(n - 1) if n else ok((1,), (4096,), ())\nf(12)")
    frame = panel.locator(".gpumagic-last .gpumagic-message", has_text="in f, ").first
    frame.wait_for()
    tab.start("%%device 0\nheld('folded')")
    try:
        frame.wait_for(state="hidden")
        assert panel.locator(".gpumagic-last .gpumagic-headline").is_visible()
        panel.locator(".gpumagic-last summary").click()
        tab.page.wait_for_timeout(1200)  # later frames leave it as the user has set it
        assert frame.is_visible()
    finally:
        (lab.directory / "folded").touch()
    tab.finish()


def test_the_checks_are_shown_and_can_be_switched(tab, panel):
    def switch(name, **state):
        return panel.get_by_role("switch", name=name, **state)

    switch("--races", checked=False).click()
    switch("--check", checked=True, disabled=True).wait_for()
    tab.run("%gpu check")
    tab.page.get_by_text("--races, which includes --check, is on").wait_for()
    switch("--races", checked=True).click()
    switch("--check", checked=False).click()
    switch("--check", checked=True).wait_for()
    tab.run("overrun((1,), (10,), (cp.zeros(9, 'f'),))")
    panel.locator(".gpumagic-headline", has_text="writes x[9]").wait_for()
    tab.run("%gpu check off\n%gpu check nan")
    switch("--check", checked=False).wait_for()
    switch("--nan", checked=True).click()
    switch("--nan", checked=False).wait_for()


def test_a_named_stream_and_a_variable_of_that_name_have_different_rows(tab, panel):
    for _ in range(2):
        tab.run("s = cp.cuda.Stream()")
        tab.run("%%device 0 --stream s\nok(*G)")
    panel.get_by_text("s (variable)").wait_for()
    names = panel.locator(".gpumagic-stream-name").all_inner_texts()
    assert [each for each in names if each[0] == "s"] == ["s", "s (variable)"]


def test_during_a_cell_the_device_follows_its_calls_and_a_fault_shows_as_a_stall(lab):
    with lab.notebook() as tab:
        tab.run(SETUP)
        panel = tab.page.locator(".gpumagic-panel")
        assert panel.locator(".gpumagic-ordinal").first.inner_text().startswith("GPU-")
        tab.start("cp.cuda.Device(1).use(); ok(*G); held('go')")
        try:
            panel.locator(".gpumagic-device", has_text="cuda:1").wait_for()
            panel.get_by_role("group", name="cuda:1").get_by_text("current").wait_for()
            assert panel.get_by_text("as of the last guard or watched call").is_visible()
        finally:
            (lab.directory / "go").touch()
        tab.finish()

        tab.start("bad(*G); held('slept')")
        try:
            panel.locator(".gpumagic-stream.gpumagic-stalled", has_text="bad(*G)").wait_for()
            assert "≤" in panel.locator(".gpumagic-bar.gpumagic-stalled").get_attribute("title")
        finally:
            (lab.directory / "slept").touch()
        cell = tab.page.locator(".jp-Cell", has_text="held('slept')").last
        cell.get_by_text("while running kernel fault_700").wait_for()
        assert "failed, ≤" in panel.locator(".gpumagic-bar.gpumagic-failed").get_attribute("title")


def test_panels_whose_output_is_gone_or_was_never_shown_fall_silent(tab):
    tab.run(f"{COUNT_MESSAGES}\nunclaimed = gm.Dashboard()")
    tab.run("%gpu panel")
    tab.page.evaluate(RUN_AGAIN, 5)
    tab.page.wait_for_function("document.querySelectorAll('.gpumagic-panel').length === 2")
    tab.run("pass")
    tab.run("sent.clear(); time.sleep(1)")
    tab.run("print('talking:', len(sent))")
    assert (
        tab.page.locator(".jp-OutputArea-output", has_text="talking").inner_text().strip()
        == "talking: 2"
    )


def test_a_late_fault_shows_between_cells_with_the_work_that_it_has_cost(tab, panel):
    tab.run("late, long = kernels.spin(3000), kernels.spin(60_000); late.compile(); long.compile()")
    tab.run("bad.compile(); gm.stream('behind')")
    tab.run("with cp.cuda.Device(1): long(*G)")
    tab.run("late(*G); bad(*G)")
    tab.run("ok(*G)")
    tab.run("%%device 0 --stream behind --async\nok(*G)")
    panel.locator(".gpumagic-message", has_text="fault_700").first.wait_for()
    panel.locator('.gpumagic-lost[title*="never ran"]').nth(1).wait_for()
    assert not panel.locator(".gpumagic-stream.gpumagic-busy").count()
    titles = [each.get_attribute("title") for each in panel.locator(".gpumagic-bar").all()]
    assert len([each for each in titles if re.search("(failed|killed by a fault), ≤", each)]) == 2
