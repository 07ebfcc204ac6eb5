"""The panel as a user sees it, in a real JupyterLab."""

import time

import pytest

from lab import running_lab, whats_missing

pytestmark = pytest.mark.unforked

MARKUP = "<img src=x onerror='window.injected=1'><b>$x$</b>"
SETUP = """\
%load_ext gpumagic
%xmode minimal
import pathlib, threading, time, gpumagic

def fail(text):
    raise ValueError(text)

def held(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.02)

%gpu panel"""


@pytest.fixture(scope="module")
def lab(child_env, gpu_count):
    if reason := whats_missing():
        pytest.skip(reason)
    with running_lab(child_env(gpus=gpu_count)) as lab:
        yield lab


@pytest.fixture(scope="module")
def tab(lab):
    with lab.notebook(height=4000) as tab:
        tab.run(SETUP)
        tab.page.wait_for_selector(".gpumagic-panel")
        yield tab


@pytest.fixture
def panel(tab):
    return tab.page.locator(".gpumagic-panel").first


def press(panel, label):
    panel.get_by_role("button", name=label).click()


def fail_a_launch(tab, text):
    tab.run(
        f"%%device cpu --stream loader\nwith gpumagic.annotate('batch 12'):\n"
        f"    gpumagic.launch(fail, {text!r})"
    )


def test_every_gpu_has_a_card(panel, gpu_count):
    cards = panel.locator(".gpumagic-gpu").all_inner_texts()
    assert len(cards) == gpu_count
    assert all(word in card for card in cards for word in ("Mem", "Util", "Temp", "Power"))


def test_the_panel_updates_while_a_cell_keeps_the_kernel_busy(lab, tab, panel):
    tab.start("%%device cpu:3 --stream work\nwhile not pathlib.Path('go').exists(): pass")
    try:
        panel.locator(".gpumagic-stream.gpumagic-busy", has_text="work").wait_for()
        panel.locator(".gpumagic-device", has_text="cpu:3").wait_for()
        panel.locator(".gpumagic-work", has_text="line 2: while not").wait_for()
        panel.locator(".gpumagic-bar.gpumagic-running").wait_for()
        press(panel, "Sync")
        panel.get_by_text("Sync will act once the running cell, and any queued").wait_for()
    finally:
        (lab.directory / "go").touch()
    tab.finish()
    panel.get_by_text("All queued work has ended.").wait_for()
    panel.locator(".gpumagic-stream.gpumagic-idle", has_text="work").wait_for()
    panel.locator(".gpumagic-device", has_not_text="cpu:3").wait_for()


def test_an_error_appears_with_its_message_stack_until_it_is_cleared(tab, panel):
    fail_a_launch(tab, "an older one")
    fail_a_launch(tab, "no such file")
    last = panel.locator(".gpumagic-last")
    last.locator(".gpumagic-headline", has_text="no such file").wait_for()
    stack = last.locator(".gpumagic-message").all_text_contents()
    assert "batch 12" in stack
    assert 'on stream "loader"' in stack
    assert last.locator(".gpumagic-verdict").inner_text() == "no restart needed"
    assert "✕" in panel.locator(".gpumagic-bar.gpumagic-failed").last.inner_text()
    older = panel.locator(".gpumagic-headline", has_text="an older one")
    assert not older.is_visible()
    panel.locator(".gpumagic-earlier summary").press("Enter")
    older.wait_for()
    panel.get_by_role("button", name="Free memory").focus()
    tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("Enter")
    panel.get_by_text("cleared", exact=True).wait_for()
    assert tab.page.evaluate("document.activeElement.textContent") == "Clear error"


def test_cells_overlap_on_the_timeline_and_a_late_failure_shows_by_itself(lab, tab, panel):
    header = "%%device cpu --async --after none --stream"
    tab.run(f"{header} a\ngpumagic.launch(held, 'a')\ngpumagic.launch(fail, 'too late')")
    tab.run(f"{header} b\ngpumagic.launch(held, 'a')")
    try:
        panel.locator(".gpumagic-tick", has_text="overlap").wait_for()
        panel.locator(".gpumagic-running").nth(1).wait_for()
        boxes = "bars => bars.map(bar => bar.getBoundingClientRect())"
        first, second = panel.locator(".gpumagic-running").evaluate_all(boxes)
        assert first["left"] < second["left"] < first["right"]
        assert first["bottom"] <= second["top"]
    finally:
        (lab.directory / "a").touch()
    panel.locator(".gpumagic-headline", has_text="too late").wait_for()
    press(panel, "Sync")
    panel.locator(".gpumagic-notice.gpumagic-bad", has_text="too late").wait_for()


def test_free_memory_lets_go_of_the_last_traceback(tab, panel):
    tab.run("import sys\n1 / 0")
    press(panel, "Free memory")
    panel.locator(".gpumagic-notice", has_text="%debug has lost its frames").wait_for()


def test_markup_in_a_message_or_a_name_stays_text(tab, panel):
    fail_a_launch(tab, MARKUP)
    tab.run(f"with gpumagic.device('cpu', stream={MARKUP!r}): pass\n%gpu")
    panel.locator(".gpumagic-headline", has_text=MARKUP).wait_for()
    panel.locator(".gpumagic-stream-name", has_text=MARKUP).wait_for()
    tab.page.locator(".jp-RenderedHTML td", has_text=MARKUP).wait_for()
    assert panel.locator("img, b").count() == 0
    assert tab.page.evaluate("window.injected") is None


def test_the_panel_fits_a_narrow_box_of_a_layout(tab):
    fail_a_launch(tab, "unbroken" * 30)
    tab.run(
        "import ipywidgets\n"
        "ipywidgets.HBox([gpumagic.Dashboard()], layout={'width': '240px'}).add_class('narrow')"
    )
    nested = tab.page.locator(".narrow .gpumagic-panel")
    nested.locator(".gpumagic-headline", has_text="unbroken").wait_for()
    assert 200 < nested.bounding_box()["width"] <= 240
    assert nested.evaluate("node => node.scrollWidth <= node.clientWidth")


def test_the_panel_follows_the_theme(tab, panel):
    def is_dark(part):
        colour = panel.evaluate(f"node => getComputedStyle(node).{part}")
        return int(colour.partition("(")[2].partition(",")[0]) < 128

    assert (is_dark("color"), is_dark("backgroundColor")) == (True, False)
    tab.set_theme("JupyterLab Dark")
    assert (is_dark("color"), is_dark("backgroundColor")) == (False, True)


def test_freezing_leaves_static_html_and_stops_a_panel_inside_a_layout(tab):
    panels = tab.page.locator(".gpumagic-panel")
    tab.run("%gpu panel")
    press(panels.nth(2), "Freeze")
    frozen = tab.page.locator(".jp-RenderedHTML", has_text="Frozen at")
    frozen.get_by_text("Timeline").click()
    frozen.locator("td", has_text="failed").first.wait_for()
    assert MARKUP in frozen.text_content()
    assert (panels.count(), frozen.locator("img").count()) == (2, 0)
    press(panels.nth(1), "Freeze")
    panels.nth(1).get_by_text("Frozen at").wait_for()
    assert panels.nth(1).get_by_role("button").count() == 0


WHEN_WATCHED_IS = """\
def note(wanted, name):
    from gpumagic.panel import poller, shell_thread
    while shell_thread.cell_running or poller.panels()[0].watched() != wanted:
        time.sleep(0.02)
    pathlib.Path(name).touch()
threading.Thread(target=note, args={}, daemon=True).start()"""


def test_the_kernel_hears_when_the_panel_goes_out_of_sight_and_comes_back(lab, tab, panel):
    for watched, style in ((False, "none"), (True, "")):
        tab.run(WHEN_WATCHED_IS.format((watched, f"watched-{watched}")))
        panel.evaluate("(node, style) => node.parentNode.style.display = style", style)
        panel.evaluate("node => node.scrollIntoView()")
        deadline = time.monotonic() + 20  # shorter than a view's lease
        while not (lab.directory / f"watched-{watched}").exists():
            assert time.monotonic() < deadline
            tab.page.wait_for_timeout(50)


def test_after_a_reload_the_panel_is_live_and_has_its_history(tab, panel, gpu_count):
    def points():
        lines = panel.locator(".gpumagic-temperature .gpumagic-line")
        return lines.first.get_attribute("d").count(",") if gpu_count else 0

    before = points()
    tab.reload()
    panel.locator(".gpumagic-bar").first.wait_for()
    assert points() >= before
    tab.page.locator(".jp-RenderedHTML", has_text="Frozen at").wait_for()
    fail_a_launch(tab, "after the reload")
    panel.scroll_into_view_if_needed()
    panel.locator(".gpumagic-headline", has_text="after the reload").wait_for()


def test_nothing_is_loaded_from_the_network(tab):
    assert tab.refused == []


CLUSTER = """\
import os, signal, gpumagic, ipyparallel
cluster = ipyparallel.Cluster(n=2, controller_ip="127.0.0.1", location="127.0.0.1", log_level=40)
client = cluster.start_and_connect_sync()
pids = client[:].apply_sync(os.getpid)
client[:].execute("%load_ext gpumagic", block=True)
client[:].execute("%%device cpu --stream remote\\npass", block=True)
gpumagic.Dashboard(cluster=client)"""


def test_a_frozen_engine_is_marked_stale_beside_a_live_one(lab):
    pytest.importorskip("ipyparallel")
    with lab.notebook() as tab:
        tab.run(CLUSTER)
        try:
            first, second = (tab.page.locator(".gpumagic-engine").nth(n) for n in (0, 1))
            second.get_by_text("remote").wait_for()
            tab.run("os.kill(pids[1], signal.SIGSTOP)")
            second.get_by_text("This reading is stale").wait_for()
            first.get_by_text("live", exact=True).wait_for()
            assert second.get_by_text("remote").is_visible()
        finally:
            tab.run("os.kill(pids[1], signal.SIGCONT)\ncluster.stop_cluster_sync()")
