"""In a real JupyterLab with 8 GPUs, the panel is true of cells that have no header."""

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


def test_during_a_cell_the_device_says_as_of_when(lab, tab, panel):
    tab.start("cp.cuda.Device(1).use(); held('go')")
    try:
        panel.get_by_text("as of this cell's start").wait_for()
    finally:
        (lab.directory / "go").touch()
    tab.finish()
    panel.locator(".gpumagic-device", has_text="cuda:1").wait_for()
    panel.get_by_text("as of this cell's start").wait_for(state="detached")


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


def test_a_fault_shows_between_cells_and_under_the_next(tab, panel):
    tab.run("kernels.spin(1000)(*G); bad(*G)")
    panel.locator(".gpumagic-message", has_text="kernel fault_700").wait_for()
    panel.locator(".gpumagic-bar.gpumagic-failed").wait_for()
    assert not panel.locator(".gpumagic-stream.gpumagic-busy").count()
    tab.run("print('still', 'here')")
    cell = tab.page.locator(".jp-OutputArea", has_text="still here")
    cell.get_by_text("earlier work on the GPU has failed").wait_for()
