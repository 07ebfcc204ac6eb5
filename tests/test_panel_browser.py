"""The panel as a user sees it, in a real JupyterLab."""

import pytest

from lab import running_lab, whats_missing

pytestmark = pytest.mark.unforked

MARKUP = "<img src=x onerror='window.injected=1'><b>$x$</b>"
SETUP = """\
%load_ext gpumagic
import pathlib, time, gpumagic

def fail(text):
    raise ValueError(text)

%gpu panel"""


@pytest.fixture(scope="module")
def lab(child_env, gpu_count):
    if reason := whats_missing():
        pytest.skip(reason)
    with running_lab(child_env(gpus=gpu_count)) as lab:
        yield lab


@pytest.fixture(scope="module")
def tab(lab):
    with lab.notebook(height=2400) as tab:
        tab.run(SETUP)
        tab.page.wait_for_selector(".gpumagic-panel")
        yield tab


@pytest.fixture
def panel(tab):
    return tab.page.locator(".gpumagic-panel").first


def fail_a_launch(tab, text):
    tab.run(
        f"%%device cpu --stream loader\nwith gpumagic.annotate('batch 12'):\n"
        f"    gpumagic.launch(fail, {text!r})"
    )


def test_every_gpu_has_a_card(panel, gpu_count):
    cards = panel.locator(".gpumagic-gpu").all_inner_texts()
    assert len(cards) == gpu_count
    assert all("Memory" in card and "Utilization" in card for card in cards)


def test_the_panel_updates_while_a_cell_keeps_the_kernel_busy(lab, tab, panel):
    tab.start("%%device cpu:3 --stream work\nwhile not pathlib.Path('go').exists(): pass")
    try:
        panel.locator(".gpumagic-stream.gpumagic-busy", has_text="work").wait_for()
        panel.locator(".gpumagic-device", has_text="cpu:3").wait_for()
    finally:
        (lab.directory / "go").touch()
    tab.finish()
    panel.locator(".gpumagic-stream.gpumagic-idle", has_text="work").wait_for()
    panel.locator(".gpumagic-device", has_not_text="cpu:3").wait_for()


def test_an_error_appears_with_its_message_stack_until_it_is_cleared(tab, panel):
    fail_a_launch(tab, "no such file")
    panel.locator(".gpumagic-headline", has_text="no such file").wait_for()
    stack = panel.locator(".gpumagic-message").all_text_contents()
    assert "batch 12" in stack
    assert 'on stream "loader"' in stack
    assert panel.locator(".gpumagic-verdict").inner_text() == "no restart needed"
    tab.run("%gpu error clear")
    panel.get_by_text("none recorded").wait_for()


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
