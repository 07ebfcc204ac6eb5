"""The magics, their help and their configuration."""

from typing import Any

from IPython.core.magic import (
    Magics,
    cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from traitlets import Bool, CaselessStrEnum, Int, observe

from ..session import session
from ..watching import hooks
from . import tree
from .runner import Runner
from .text import HeaderTransformer
from .tracebacks import plain_errors


@magics_class
class GPUMagic(Magics):
    """The magics: device and stream guards for cells."""

    shell: Any
    fallback = CaselessStrEnum(
        ["cpu", "none"],
        default_value=None,
        allow_none=True,
        help='With "cpu", a missing GPU becomes cpu:N. If it is unset, GPUMAGIC_FALLBACK decides.',
    ).tag(config=True)
    watch = Bool(True, help="Whether GPU calls are watched outside guards too.").tag(config=True)
    check = Bool(False, help="Whether every cell runs as with --check.").tag(config=True)
    races = Bool(False, help="Whether every cell runs as with --races.").tag(config=True)
    race_memory = Int(64, min=1, help="The most MiB of shadow memory for --races.").tag(config=True)
    nan = Bool(False, help="Whether every cell runs as with --nan.").tag(config=True)
    keep_indices = Bool(
        True, help="Whether indices are copied to the host, so that a fault's report has its value."
    ).tag(config=True)

    def __init__(self, shell: Any, runner: Runner, headers: HeaderTransformer) -> None:
        super().__init__(shell)
        self._runner = runner
        self._headers = headers
        session.keep_indices = self.keep_indices
        hooks.turn(bool(self.watch), requested=self._sets_watch(self.config))

    @observe("fallback")
    def _set_fallback(self, change: Any) -> None:
        session.fallback = change.new

    @observe("watch")
    def _set_watch(self, change: Any) -> None:
        hooks.turn(change.new)

    def update_config(self, config: Any) -> None:
        """Takes a %config setting. No observer hears of `watch = True`, which is the default."""
        super().update_config(config)
        if self._sets_watch(config):
            hooks.turn(bool(self.watch))

    def _sets_watch(self, config: Any) -> bool:
        return "watch" in config.get(type(self).__name__, ())

    @observe("check")
    def _set_check(self, change: Any) -> None:
        hooks.check_everywhere(change.new)

    @observe("races")
    def _set_races(self, change: Any) -> None:
        hooks.races_everywhere(change.new)

    @observe("race_memory")
    def _set_race_memory(self, change: Any) -> None:
        session.race_memory = change.new << 20

    @observe("nan")
    def _set_nan(self, change: Any) -> None:
        from ..nan import switch

        switch.turn(session, change.new)

    @observe("keep_indices")
    def _set_keep_indices(self, change: Any) -> None:
        session.keep_indices = change.new

    def unregister(self) -> None:
        manager = self.shell.magics_manager
        for kind, names in self.magics.items():
            for name in names:
                manager.magics[kind].pop(name, None)
        manager.registry.pop(type(self).__name__, None)
        if self in self.shell.configurables:
            self.shell.configurables.remove(self)

    @no_var_expand
    @needs_local_scope
    @cell_magic("device")  # type: ignore[arg-type]
    def device_cell(self, line: str, cell: str, local_ns: Any = None) -> Any:
        """Run the cell on a device and a stream, and fail it if its work faults.

        Usage::

            %%device [DEVICES] [--stream NAMES] [--priority high] [--async] [--after NAMES|none]
                     [--time] [--check] [--races] [--nan] [--trace | --step] [--isolate]

        DEVICES
            0, cuda:0 or gpu:0 for a GPU; cpu or cpu:1 for the host; nothing for the current GPU.
            Also a UUID, auto (most free memory), local (this worker's), 0,1 or all.
            $name and {expr} are expanded.
        --stream NAMES
            The stream in a variable of that name, or else a named stream, made once and kept.
        --priority high
            For a named stream, when it is made.
        --async
            Return at once. Later cells queue behind it; other --async cells only if they
            mention the same data.
        --after NAMES|none
            With --async, the streams to wait for instead.
        --time
            Print the GPU's time and the host's.
        --check
            Turn a bad index, a wrong launch or a fault inside your kernel into an ordinary
            exception, so that CUDA survives.
        --races
            As --check, and also find data races, divergent barriers and unwritten shared memory.
        --nan
            Name the PyTorch operation where a NaN or an infinity began.
        --trace
            Mark every watched call, and the statements inside loops; report the iteration.
        --step
            Wait after each statement, watched call and PyTorch operation, to find a fault.
        --isolate
            Run in a worker process. If the cell fails, even fatally, no variable changes.

        The cell waits for its work, and then every library's device and stream are put back.
        Put %%device above %%time and %%capture, which can swallow errors.
        """
        # Reached only from inside another cell; the transformers take the usual case.
        shell = self.shell
        lines = f"%%device {line}\n{cell}\n".splitlines(keepends=True)
        source = shell.transform_cell("".join(self._headers.marked(lines)))
        file = shell.compile.cache(source, shell.execution_count)
        module = shell.compile.ast_parse(source, file)
        tree.guard_headers(module, "last_expr", display="keep")
        code = shell.compile(shell.transform_ast(module), file, "exec")
        try:
            exec(code, shell.user_global_ns, shell.user_ns if local_ns is None else local_ns)
        finally:
            value = self._runner.cells.take_kept()
        return None if cell.rstrip().endswith(";") else value

    @no_var_expand
    @line_magic("device")  # type: ignore[arg-type]
    def device_line(self, line: str) -> None:
        """Give every later cell this header, and hold its device between cells.

        Usage::

            %device DEVICE [flags]   as for %%device; a cell's own header wins
            %device off              put the device and the streams back
            %device                  print the header
        """
        from . import header

        default, word = self._runner.cells.default_header, line.partition("#")[0].strip().lower()
        with plain_errors(self.shell):
            if not word:
                print(default.describe())
            elif word == "off":
                default.stop()
            else:
                default.start(line.strip(), header.parse(line, self.shell.user_ns))

    @no_var_expand
    @line_magic
    def gpu(self, line: str) -> None:
        """Show the devices, the streams and the last error.

        Usage::

            %gpu                 the status, as a table
            %gpu help            all the commands and flags, on one screen
            %gpu check on|off    run every cell as with --check, or stop that
            %gpu check races     run every cell as with --races
            %gpu check nan       run every cell as with --nan; %gpu check off stops all three
            %gpu check           whether that is on, and which kernels it has checked
            %gpu panel           the live panel
            %gpu sync            wait for all work, and raise its failure
            %gpu error           the last error's report
            %gpu error clear     forget the errors so far
            %gpu memory          who holds GPU memory
            %gpu free            release what no variable holds
            %gpu simulate [N]    with no GPU, simulate N of them; run it before any GPU import
            %gpu doctor          check the installation; with --check, try the GPU too
        """
        from . import commands

        with plain_errors(self.shell):
            commands.run(line)
