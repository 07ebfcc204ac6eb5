"""Drive a real JupyterLab in a headless Chromium, with settings and files of its own."""

import importlib.util
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

TIMEOUT = 90
_BROWSER_FLAGS = ["--disable-background-networking", "--disable-gpu", "--disable-dev-shm-usage"]
_SERVER_FLAGS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
_PRIVATE_FOLDERS = [
    "IPYTHONDIR",
    "JUPYTER_CONFIG_DIR",
    "JUPYTER_DATA_DIR",
    "JUPYTER_RUNTIME_DIR",
    "JUPYTERLAB_SETTINGS_DIR",
    "JUPYTERLAB_WORKSPACES_DIR",
]
_KERNEL = {"name": "under-test", "display_name": "Python 3", "language": "python"}
_KERNEL_IS_IDLE = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    return kernel?.status === "idle" && kernel.connectionStatus === "connected";
}"""
_START_CELL = """(source) => {
    const notebook = jupyterapp.shell.currentWidget.content;
    const shared = notebook.model.sharedModel;
    notebook.activeCellIndex = shared.cells.length - 1;
    notebook.activeCell.model.sharedModel.setSource(source);
    window.cellEnded = jupyterapp.commands.execute("notebook:run-cell");
    shared.addCell({ cell_type: "code", metadata: { trusted: true } });
}"""


def _chromium() -> str | None:
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)


def whats_missing() -> str | None:
    """Why JupyterLab cannot be driven here, or None if it can."""
    for package in ("jupyterlab", "playwright"):
        if importlib.util.find_spec(package) is None:
            return f"needs {package}"
    return None if _chromium() else "needs chromium on PATH"


class Tab:
    """An open notebook. `refused` lists the requests that were meant for any other server."""

    def __init__(self, page: Any, refused: list[str]) -> None:
        self.page = page
        self.refused = refused

    def start(self, source: str) -> None:
        """Type a new cell and start it."""
        self.page.evaluate(_START_CELL, source)

    def finish(self) -> None:
        self.page.evaluate("window.cellEnded.then(() => null)")

    def run(self, source: str) -> None:
        self.start(source)
        self.finish()

    def reload(self) -> None:
        """Save, and load the page again. The kernel lives on."""
        self.command("docmanager:save")
        self.page.reload()
        self.page.wait_for_function(_KERNEL_IS_IDLE)
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def command(self, name: str, **arguments: object) -> None:
        script = "([name, args]) => jupyterapp.commands.execute(name, args).then(() => null)"
        self.page.evaluate(script, [name, arguments])

    def set_theme(self, theme: str) -> None:
        self.command("apputils:change-theme", theme=theme)
        self.page.wait_for_selector(f'body[data-jp-theme-name="{theme}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


class Lab:
    """`directory` is the kernels' working directory."""

    def __init__(self, directory: Path, origin: str, token: str, browser: Any) -> None:
        self.directory = directory
        self._origin = origin
        self._token = token
        self._browser = browser

    @contextmanager
    def notebook(self, width: int = 1100, height: int = 1400, scale: float = 1) -> Iterator[Tab]:
        """A new, empty notebook with a kernel of its own."""
        name = f"n{secrets.token_hex(4)}"
        empty = {"cells": [], "metadata": {"kernelspec": _KERNEL}}
        document = json.dumps(empty | {"nbformat": 4, "nbformat_minor": 5})
        (self.directory / f"{name}.ipynb").write_text(document)
        refused: list[str] = []

        def refuse(route: Any) -> None:
            refused.append(route.request.url)
            route.abort()

        size = {"width": width, "height": height}
        with self._browser.new_context(viewport=size, device_scale_factor=scale) as context:
            context.set_default_timeout(TIMEOUT * 1000)
            context.route(lambda url: not url.startswith(f"{self._origin}/"), refuse)
            page = context.new_page()
            page.goto(f"{self._origin}/lab/workspaces/{name}/tree/{name}.ipynb?token={self._token}")
            page.wait_for_function(_KERNEL_IS_IDLE)
            page.wait_for_selector("#jupyterlab-splash", state="detached")
            yield Tab(page, refused)

    @contextmanager
    def offline(self, file: Path) -> Iterator[Any]:
        """A page that shows an HTML file, and can load nothing else."""
        with self._browser.new_context(offline=True) as context:
            page = context.new_page()
            page.goto(file.as_uri())
            yield page


@contextmanager
def running_lab(kernel_env: Mapping[str, str]) -> Iterator[Lab]:
    """A server on a free local port, whose kernels are this interpreter with `kernel_env`."""
    from playwright.sync_api import sync_playwright

    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lab-")))
        folders = {name: str(home / name.lower()) for name in _PRIVATE_FOLDERS}
        _install_kernel(Path(folders["JUPYTER_DATA_DIR"]), {**kernel_env, **folders})
        directory, log, token = home / "notebooks", home / "server.log", secrets.token_hex(16)
        directory.mkdir()
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *_SERVER_FLAGS],
            cwd=directory,
            env=os.environ | folders | {"JUPYTER_TOKEN": token},
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(_stop, server)
        chromium = stack.enter_context(sync_playwright()).chromium
        browser = chromium.launch(executable_path=_chromium(), args=_BROWSER_FLAGS)
        stack.callback(browser.close)
        port = _port_of(server, Path(folders["JUPYTER_RUNTIME_DIR"]), log)
        yield Lab(directory, f"http://127.0.0.1:{port}", token, browser)


def _install_kernel(data: Path, env: Mapping[str, str]) -> None:
    folder = data / "kernels" / _KERNEL["name"]
    folder.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    changed = {name: value for name, value in env.items() if os.environ.get(name) != value}
    (folder / "kernel.json").write_text(json.dumps(_KERNEL | {"argv": argv, "env": changed}))


def _port_of(server: subprocess.Popen[bytes], runtime: Path, log: Path) -> int:
    """Wait until the server accepts connections, and return its port."""
    deadline = time.monotonic() + TIMEOUT
    while server.poll() is None and time.monotonic() < deadline:
        for file in runtime.glob("jpserver-*.json"):
            # The server creates this file, then fills it, and only then starts to listen.
            with suppress(json.JSONDecodeError, ConnectionRefusedError):
                port = json.loads(file.read_text())["port"]
                socket.create_connection(("127.0.0.1", port)).close()
                return port
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")


def _stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()  # it shuts its kernels down first
    try:
        server.wait(30)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
