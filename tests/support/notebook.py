"""Drive a real ipykernel the way a notebook front end does, and collect what it would show."""

import ast
import os
import queue
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import KernelManager

TIMEOUT = 90
COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
PRELUDE = """\
%load_ext gpumagic
import gpumagic

def where():
    return str(gpumagic.current_device())

def fail():
    raise ValueError("the launch went wrong")

"""


def without_colour(text: str) -> str:
    return COLOUR.sub("", text)


@dataclass
class Result:
    """One execution: the kernel's reply, and its outputs in the order in which they came."""

    reply: dict[str, Any] = field(repr=False)
    outputs: list[tuple[str, dict[str, Any]]]

    def _of(self, kind: str) -> list[dict[str, Any]]:
        return [content for name, content in self.outputs if name == kind]

    def _stream(self, name: str) -> str:
        return without_colour("".join(c["text"] for c in self._of("stream") if c["name"] == name))

    @property
    def status(self) -> str:
        return self.reply["status"]

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def count(self) -> int | None:
        return self.reply.get("execution_count")

    @property
    def values(self) -> list[str]:
        return [content["data"]["text/plain"] for content in self._of("execute_result")]

    @property
    def value(self) -> str | None:
        return self.values[-1] if self.values else None

    @property
    def stdout(self) -> str:
        return self._stream("stdout")

    @property
    def stderr(self) -> str:
        return self._stream("stderr")

    @property
    def displays(self) -> list[dict[str, Any]]:
        return [content["data"] for content in self._of("display_data")]

    @property
    def errors(self) -> list[dict[str, Any]]:
        return self._of("error")

    @property
    def ename(self) -> str | None:
        return self.errors[-1]["ename"] if self.errors else self.reply.get("ename")

    @property
    def traceback(self) -> str:
        return without_colour("\n".join(line for e in self.errors for line in e["traceback"]))

    @property
    def page(self) -> str:
        """What `name?` sends to the pager."""
        pages = [p["data"] for p in self.reply.get("payload", []) if p["source"] == "page"]
        return without_colour("\n".join(page["text/plain"] for page in pages))

    @property
    def text(self) -> str:
        """Everything that the user can read under the cell, in whichever kind of output."""
        shown = [bundle.get("text/plain", "") for bundle in self.displays]
        parts = [self.stdout, self.stderr, *shown, *self.values, self.traceback]
        return "\n".join(part for part in parts if part)


class _ThisPython(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python")


class Notebook:
    """A kernel of this interpreter, with a profile and a working directory of its own."""

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        self._env = dict(os.environ if env is None else env)
        self._outputs: dict[str, list[tuple[str, dict[str, Any]]]] = {}
        self._running: list[str] = []

    def __enter__(self) -> Self:
        self._home = tempfile.TemporaryDirectory(prefix="kernel-")
        self.directory = self._home.name
        self.manager = KernelManager(
            kernel_spec_manager=_ThisPython(),
            connection_file=os.path.join(self.directory, "kernel.json"),
            # Unix sockets, since kernels that start together can pick the same TCP port.
            **({} if os.name == "nt" else {"transport": "ipc", "ip": f"{self.directory}/k"}),
        )
        env = {**self._env, "IPYTHONDIR": os.path.join(self.directory, "ipython")}
        # With this variable set, ipykernel stops forwarding what C code prints.
        env.pop("PYTEST_CURRENT_TEST", None)
        self.manager.start_kernel(env=env, cwd=self.directory)
        self.client = self.manager.client()
        self.client.start_channels(hb=False)
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._home.cleanup()

    @property
    def pid(self) -> int:
        return self.manager.provisioner.pid

    def run(
        self, code: str, silent: bool = False, *, answers: Iterable[str] = (), **options: Any
    ) -> Result:
        """Run a cell to its end. `answers` are typed at its prompts, such as those of %debug."""
        self.start(code, silent, **options)
        return self.finish(answers)

    def eval(self, expression: str) -> Any:
        """The value of an expression whose repr is a literal. Leaves history and `_` alone."""
        request = {"value": f"repr(({expression}))"}
        answer = self.run("", True, user_expressions=request).reply["user_expressions"]["value"]
        if answer["status"] != "ok":
            raise RuntimeError(without_colour("\n".join(answer["traceback"])))
        return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))

    def start(self, code: str, silent: bool = False, **options: Any) -> None:
        """Queue a cell. Each `finish` collects the oldest one that is still queued."""
        options = {"store_history": not silent, "stop_on_error": False, **options}
        request = self.client.execute(code, silent=silent, allow_stdin=True, **options)
        self._running.append(request)
        self._outputs[request] = []

    def wait_for(self, text: str) -> None:
        """Wait until the running cell has printed `text`."""
        so_far = Result({}, self._outputs[self._running[0]])
        self._pump(lambda: text in so_far.stdout or self._is_idle(self._running[0]))
        if text not in so_far.stdout:
            raise RuntimeError(f"the cell ended without printing {text!r}:\n{so_far.text}")

    def interrupt(self) -> None:
        self.manager.interrupt_kernel()

    def finish(self, answers: Iterable[str] = ()) -> Result:
        request = self._running.pop(0)
        self._pump(lambda: self._is_idle(request), answers)
        outputs = self._outputs.pop(request)
        shown = [output for output in outputs if output[0] not in ("status", "execute_input")]
        return Result(self._reply_to(request), shown)

    def complete(self, code: str) -> list[str]:
        """The matches that Tab offers at the end of `code`."""
        return self._reply_to(self.client.complete(code))["matches"]

    def _is_idle(self, request: str) -> bool:
        return ("status", {"execution_state": "idle"}) in self._outputs[request]

    def _reply_to(self, request: str) -> dict[str, Any]:
        while True:
            message = self.client.get_shell_msg(timeout=TIMEOUT)
            if message["parent_header"].get("msg_id") == request:
                return message["content"]

    def _pump(self, done: Callable[[], bool], answers: Iterable[str] = ()) -> None:
        answers = iter(answers)
        deadline = time.monotonic() + TIMEOUT
        while not done():
            self._check_alive(deadline)
            try:
                message = self.client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                if self.client.stdin_channel.msg_ready():
                    self.client.get_stdin_msg()
                    self.client.input(next(answers, "q"))
                continue
            outputs = self._outputs.get(message["parent_header"].get("msg_id"), [])
            outputs.append((message["msg_type"], message["content"]))

    def _wait_until_ready(self) -> None:
        # Outputs are lost until the subscription is up, so ask until one arrives.
        deadline = time.monotonic() + TIMEOUT
        while True:
            self._check_alive(deadline)
            request = self.client.kernel_info()
            try:
                self.client.get_iopub_msg(timeout=0.2)
            except queue.Empty:
                continue
            self._reply_to(request)
            return

    def _check_alive(self, deadline: float) -> None:
        if not self.manager.is_alive():
            raise RuntimeError("the kernel died")
        if time.monotonic() > deadline:
            raise TimeoutError(f"the kernel did not answer within {TIMEOUT} s")


@contextmanager
def extension_loaded(env: Mapping[str, str], setup: str = "") -> Iterator[Notebook]:
    """A notebook that has loaded and imported gpumagic, and then run `setup`.

    In it, `where()` names the current device, and `fail()` is a function to launch.
    """
    with Notebook(env) as notebook:
        result = notebook.run(PRELUDE + setup)
        assert result.ok, result.text
        yield notebook


def assert_refused(notebook: Notebook, header: str, *words: str) -> None:
    """The header fails its cell with one short, frameless message, and the body does not run."""
    notebook.run("body_ran = False")
    result = notebook.run(f"{header}\nbody_ran = True")
    assert result.status == "error", result.text
    assert len(result.errors) == 1, result.text
    assert not notebook.eval("body_ran")
    assert result.text.count(result.errors[0]["evalue"]) == 1, result.text
    assert len(result.text.strip().splitlines()) <= 8, result.text
    assert not re.search(r"Traceback|--> |\.py\b", result.text), result.text
    for word in words:
        assert word in result.traceback
