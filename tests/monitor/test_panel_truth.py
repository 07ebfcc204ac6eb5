"""In a real JupyterLab with 8 GPUs, the panel says nothing false, whatever happens around it."""

import os
import signal
import subprocess
import sys

import nbformat
import pytest

from lab import running_lab, whats_missing
from shells import KERNELS

pytestmark = pytest.mark.unforked

SETUP = f"""\
%load_ext gpumagic
%xmode minimal
{KERNELS}
import os, pathlib, time, testbed

def held(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.02)

%gpu panel"""


@pytest.fixture(scope="module")
def lab(child_env, pytestconfig):
    if reason := whats_missing() or (pytestconfig.getoption("--gpu") and "needs the simulator"):
        pytest.skip(reason)
    with running_lab(child_env(gpus=8, early=True)) as lab:
        yield lab


@pytest.fixture(scope="module")
def tab(lab):
    """Its tests follow one kernel, from before CUDA starts until after it has ended."""
    with lab.notebook(height=3000) as tab:
        tab.run(SETUP)
        yield tab


@pytest.fixture
def panel(tab):
    found = tab.page.locator(".gpumagic-panel").first
    found.scroll_into_view_if_needed()
    return found


def press(panel, label):
    panel.get_by_role("button", name=label).click()


def set_style(panel, **style):
    panel.evaluate("(node, style) => Object.assign(node.parentNode.style, style)", style)


def test_before_cuda_starts_a_cards_title_can_be_typed_into_a_header(tab, panel):
    title = panel.locator(".gpumagic-ordinal").nth(5).inner_text()
    tab.run(f"%%device {title}\nx = cp.empty(2**30, 'b')")
    card = panel.get_by_role("group", name="cuda:5")
    card.locator(".gpumagic-process", has_text="this notebook").get_by_text("1.0 GiB").wait_for()


def test_other_processes_are_text_and_a_long_list_is_folded(tab, panel, tmp_path):
    (program := tmp_path / "<img>").symlink_to("/bin/sleep")
    with subprocess.Popen([program, "12345"]) as other:
        try:
            tab.run(
                "gm.backends.cuda.processes._sees_all = lambda: True\n"
                "testbed.machine.gpus[2].others = dict.fromkeys(range(5**10, 5**10 + 6), 2**20)"
                f" | {{{other.pid}: 2**31}}"
            )
            panel.get_by_text("which this notebook is not using").click()
            card = panel.get_by_role("group", name="cuda:2")
            card.get_by_text("<img>").wait_for()
        finally:
            other.kill()
    assert card.locator(".gpumagic-process:visible").count() == 2
    card.get_by_text("5 more", exact=True).click()
    assert card.locator(".gpumagic-process:visible").count() == 7
    assert card.locator("img").count() == 0 and "12345" not in card.inner_text().split()


def test_cells_that_ran_in_turn_out_of_sight_do_not_overlap(tab, panel):
    set_style(panel, display="none")
    tab.run("slow = kernels.spin(1000); slow.compile()")
    for stream in "ab":
        tab.run(f"%%device 5 --stream {stream} --async\nslow(*G); x;")
    tab.page.wait_for_timeout(2500)
    tab.run("%gpu sync")
    set_style(panel, display="")
    panel.scroll_into_view_if_needed()
    row = panel.locator(".gpumagic-stream", has=tab.page.get_by_text("b", exact=True))
    row.locator(".gpumagic-done").wait_for()
    assert panel.locator(".gpumagic-band").count() == 0 and "overlap" not in panel.inner_text()


def test_an_unguarded_stream_shows_its_variable_and_line_while_its_cell_runs(lab, tab, panel):
    tab.start(
        "def work():\n    kernels.spin(5000)(*G)\nside = cp.cuda.Stream(non_blocking=True)\n"
        "with side: work()\nheld('seen')"
    )
    try:
        first = panel.locator(".gpumagic-stream").first
        first.locator(".gpumagic-work", has_text="in work, In[").wait_for()
        assert first.locator(".gpumagic-stream-name").inner_text() == "side"
    finally:
        (lab.directory / "seen").touch()
    tab.finish()


def test_exceptions_blocks_and_isolated_cells_have_their_own_bars(tab, panel):
    tab.run("%%device cpu --stream typo\n1 / 0")
    tab.run("with gm.device('cpu', 'block'): pass")
    tab.run("%%device cpu --isolate\npass")
    for name, kind in [("typo", "stopped"), ("block", "done"), ("isolated", "done")]:
        panel.locator(".gpumagic-stream", has_text=name).locator(f".gpumagic-{kind}").wait_for()
    assert panel.locator(".gpumagic-failed").count() == 0


def test_in_a_narrow_panel_each_bar_is_inside_its_row(tab, panel):
    tab.run("for n in range(9):\n    with gm.device('cpu', f'row{n}'): pass")
    panel.locator(".gpumagic-stream", has_text="row8").locator(".gpumagic-bar").wait_for()
    set_style(panel, maxWidth="500px")
    rows = panel.locator(".gpumagic-stream", has=tab.page.locator(".gpumagic-bar"))
    pairs = rows.evaluate_all(
        "rows => rows.map(row => [row, row.querySelector('.gpumagic-bar')]"
        ".map(node => node.getBoundingClientRect()))"
    )
    set_style(panel, maxWidth="")
    assert len(pairs) > 3
    assert all(row["top"] <= bar["top"] < bar["bottom"] <= row["bottom"] for row, bar in pairs)


def test_buttons_pressed_during_run_all_spare_a_later_error_and_both_answer(lab, tab, panel):
    tab.run("%%device cpu\ngm.launch(int, 'before')")
    panel.locator(".gpumagic-headline", has_text="before").wait_for()
    tab.start("%%device cpu --stream all\nheld('pressed')")
    try:
        tab.start("%%device cpu\ngm.launch(int, 'after' * 10_000)")
        panel.locator(".gpumagic-busy", has_text="held('pressed')").wait_for()
        press(panel, "Clear error")
        press(panel, "Sync")
        panel.get_by_text("and any queued behind it").wait_for()
    finally:
        (lab.directory / "pressed").touch()
    panel.get_by_text("All queued work has ended.").wait_for()
    assert panel.get_by_text("A later one is kept").is_visible()
    (headline,) = panel.locator(".gpumagic-headline").all_text_contents()
    assert "afterafter" in headline and len(headline) < 500


def test_a_kernel_that_falls_silent_is_not_shown_as_live(lab, tab, panel):
    tab.run("pathlib.Path('pid').write_text(str(os.getpid()))")
    pid = int((lab.directory / "pid").read_text())
    panel.scroll_into_view_if_needed()
    os.kill(pid, signal.SIGSTOP)
    try:
        panel.get_by_text("No word from the kernel").wait_for()
    finally:
        os.kill(pid, signal.SIGCONT)
    panel.get_by_text("No word from the kernel").wait_for(state="detached")


def test_the_whole_stack_is_in_sight_in_a_side_view_and_the_restart_outlasts_it(tab, panel):
    tab.run("def f(n):\n    return f(n - 1) if n else bad(*G)")
    tab.run("%%device 5\nf(14)")
    panel.locator(".gpumagic-fatal").wait_for()
    set_style(panel, maxWidth="420px")
    top, error = panel.bounding_box()["y"], panel.locator(".gpumagic-last").bounding_box()
    set_style(panel, maxWidth="")
    assert error["y"] - top < 150
    assert panel.locator(".gpumagic-last .gpumagic-message", has_text="in f, ").count() == 15
    press(panel, "Clear error")
    panel.get_by_text("CUDA needs a restart").wait_for()
    tab.run("%gpu panel")
    press(tab.page.locator(".gpumagic-panel").nth(1), "Freeze")
    frozen = tab.page.locator(".jp-RenderedHTML", has_text="Frozen at")
    frozen.get_by_text("CUDA needs a restart").wait_for()
    cells = frozen.locator("td:visible")
    heights = "cells => cells.map(cell => cell.offsetHeight)"
    wide = cells.evaluate_all(heights)
    set_style(frozen, maxWidth="300px")
    assert cells.evaluate_all(heights) == wide
    assert cells.evaluate_all("cells => cells.every(c => c.scrollWidth <= c.clientWidth)")
    assert frozen.evaluate("node => node.scrollWidth <= 300")


def test_after_a_restart_the_panel_says_that_it_is_disconnected(tab, panel):
    tab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    assert "%load_ext gpumagic" in panel.get_by_text("Disconnected").inner_text()
    assert panel.get_by_role("button").count() == 0


def test_freezing_after_a_reload_says_that_it_is_not_saved(lab):
    with lab.notebook() as tab:
        tab.run("%load_ext gpumagic\n%gpu panel")
        tab.page.wait_for_selector(".gpumagic-panel")
        tab.reload()
        press(tab.page.locator(".gpumagic-panel"), "Freeze")
        tab.page.get_by_text("the notebook will not keep it").wait_for()


def test_an_executed_export_shows_the_table_offline(lab, child_env):
    cell = nbformat.v4.new_code_cell("%load_ext gpumagic\n%gpu panel")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), lab.directory / "export.ipynb")
    command = [sys.executable, "-m", "nbconvert", "--execute", "--to", "html", "export.ipynb"]
    subprocess.run(command, cwd=lab.directory, env=child_env(), check=True, capture_output=True)
    with lab.offline(lab.directory / "export.html") as page:
        assert page.get_by_role("cell", name="Simulated GPU").first.is_visible()
