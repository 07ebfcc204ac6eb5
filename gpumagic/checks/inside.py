"""The check inside a kernel: an instrumented kernel is launched in its place."""

import functools
import sys
from collections.abc import Callable

from .. import ptx
from ..backends.cuda import contexts, driver, host_memory
from ..core import codes
from ..core.errors import LaunchError
from ..core.notices import say, say_once
from ..core.sizes import size_text
from ..faults import caught, kernel_faults, message_stack, remedies
from ..faults.findings import KernelFault, NotChecked, RaceFinding
from ..libraries import recognise
from ..libraries.hook_points import Kind, Launch
from ..libraries.registry import LIBRARIES
from ..libraries.substitution import CompiledKernel, Substitution, offered
from ..marks import sources, stacks
from ..session import session
from . import coverage, decoding, instrumented, kernel_lines, race_decoding, shadow_memory
from .check import Check, Trigger
from .coverage import Coverage
from .redzones import Redzones

NOTICE_SECONDS = 5.0
# The watchdog of a GPU that drives a display can end a kernel after 2 seconds.
NOTICE_SECONDS_WITH_A_WATCHDOG = 1.0
_UNTRACED = "some of its accesses cannot be traced to an array"
_REFUSALS = (*codes.REFUSED_LAUNCH, codes.COOPERATIVE_LAUNCH_TOO_LARGE)


@functools.cache
def _has_watchdog(gpu: int) -> bool:
    return bool(driver.device_attribute(gpu, "KERNEL_EXEC_TIMEOUT"))


class Inside(Check[Launch]):
    """Raises what the instrumented kernel has recorded. Without one, it checks the redzones."""

    kind, triggers = Kind.KERNEL, (Trigger.CHECK,)
    _kernel: CompiledKernel | None = None
    _running: instrumented.InstrumentedKernel | None = None  # until its record has been read
    _shadow: shadow_memory.Shadow | None = None  # that it uses, under --races
    _redzones: Redzones | None = None
    _bug: Exception | None = None  # held, since the library's launch is not to fail of it
    _has_notified = False

    def prepare(self) -> bool:
        launch = self.call.details
        if launch.can_be_substituted():
            if not self.call.is_captured:
                self._say_if_timed()
                return True
            self._note(Coverage.NONE, "it went into a graph capture")
        elif launch.needed_version:
            self._say_unchecked(f"that needs {launch.needed_version}")
        else:
            self._note(Coverage.NONE, launch.why_not_substituted())
        return False

    def _say_if_timed(self) -> None:
        call = self.call
        if stacks.walk(call.caller, call.hidden).timed and not call.details.is_a_trial():
            say_once(
                "timed under --check",
                f"kernel {call.details.name} is being timed under --check, which "
                "slows each launch. For its true time, turn --check off.",
            )

    def _note(self, level: Coverage, reason: str = "") -> None:
        coverage.note(self.call.details.name, level, reason)
        if reason:
            self.call.findings.append(NotChecked(reason))

    def launch(self, original: Callable[[], object], finish: Callable[[], object]) -> object:
        launch = self.call.details
        gpu = self.call.device.ordinal
        is_out_of_reach = functools.partial(host_memory.is_out_of_reach, gpu)
        offer = Substitution(launch, self._choose, finish, self._allocations, is_out_of_reach)
        try:
            return launch.make(original, offer)
        except Exception as error:
            code = recognise.cuda_code(error)
            if self._running is None or self._kernel is None or code not in _REFUSALS:
                raise
        # The driver has refused it, so nothing has run. It may refuse the original too.
        races = self._shadow is not None
        self._give_back(self._running)
        self._fill_redzones()
        result = original()
        reason = f"the instrumented kernel could not be launched: {codes.headline(code)}"
        instrumented.remember(self._kernel, gpu, races, reason)
        self._say_unchecked(reason)
        return result

    def _allocations(self) -> list[range]:
        loaded = (each for each in LIBRARIES if each.module in sys.modules)
        return [
            found for each in loaded for found in each.memory.allocations(self.call.device.ordinal)
        ]

    def _choose(self, describe: Callable[[], CompiledKernel]) -> object:
        try:
            try:
                return self._take(describe())
            except ptx.CannotInstrumentError as reason:
                self._say_unchecked(str(reason))
                self._fill_redzones()
        except Exception as error:
            self._bug = error
        return None

    def _take(self, kernel: CompiledKernel) -> object:
        self._kernel = kernel
        plan, gaps = self._plan(kernel)
        self._facts = kernel.grid, [(each.bounds, each.view) for each in kernel.arrays]
        if kernel.is_timed and self._facts == plan.last_passed:
            self.waits = False
            return None
        if harm := self.call.details.harm_of_trials(decoding.updated_in_place(kernel, plan)):
            self.call.give_notice(harm)
        try:
            self._in_a_context(functools.partial(self._prepare, plan, kernel))
        except shadow_memory.TooLittleMemoryError as error:
            gaps = [
                self._without_races(f"{self.call.device} has no {size_text(error.args[0])} free")
            ]
            plan = instrumented.plan_of(kernel, self.call.device.ordinal)
            self._in_a_context(functools.partial(self._prepare, plan, kernel))
        gaps += filter(None, [plan.program.gap])
        if self._shadow is not None and plan.code.races is not None:
            gaps += [*plan.code.races.gaps, *self._shadow.gaps]
        if plan.code.unchecked:
            gaps.insert(0, _UNTRACED)
            self.call.findings.append(NotChecked(_UNTRACED))
            self._say_untraced(kernel, plan)
            self._fill_redzones()
        coverage.note(kernel.name, Coverage.PARTIAL if gaps else Coverage.FULL, "; ".join(gaps))
        return self._running and self._running.launchable

    def _plan(self, kernel: CompiledKernel) -> tuple[instrumented.Plan, list[str]]:
        """Returns the kernel's plan, and why that looks for no races although it should."""
        gpu = self.call.device.ordinal
        if not session.races:
            return instrumented.plan_of(kernel, gpu), []
        try:
            return instrumented.plan_of(kernel, gpu, races=True), []
        except ptx.CannotInstrumentError as reason:
            return instrumented.plan_of(kernel, gpu), [self._without_races(str(reason))]

    def _without_races(self, reason: str) -> str:
        name = self.call.details.name
        say_once(
            ("no races", name),
            f"--races cannot look at kernel {name}: {reason}. It is checked as under --check.",
        )
        return f"races are not looked for: {reason}"

    def _in_a_context(self, step: Callable[[], None]) -> None:
        try:
            step()
        except LaunchError as error:
            if error.code != codes.INVALID_CONTEXT:
                raise
            # A new thread has no context until it launches.
            with contexts.bound(self.call.device.ordinal):
                step()

    def _prepare(self, plan: instrumented.Plan, kernel: CompiledKernel) -> None:
        """Takes an instrumented kernel and its shadow memory, and queues what its launch needs."""
        running, stream = plan.take(kernel), self.call.stream
        try:
            if plan.code.races is not None:
                self._shadow = shadow_memory.take(kernel, plan.code.races, stream)
            running.prepare(kernel, stream, self._shadow.table if self._shadow else b"")
        except (LaunchError, shadow_memory.TooLittleMemoryError):
            self._give_back(running)
            raise
        self._running = running

    def _give_back(self, running: instrumented.InstrumentedKernel) -> None:
        shadow, self._running, self._shadow = self._shadow, None, None
        running.plan.give_back(running)
        if shadow is not None:
            shadow_memory.give_back(shadow.buffer)

    def _fill_redzones(self) -> None:
        redzones = Redzones(self.call)
        self._redzones = redzones if redzones.fill() else None

    def _say_unchecked(self, reason: str) -> None:
        self._note(Coverage.NONE, reason)
        name = self.call.details.name
        seen = ", and only a write just past a new CuPy array is seen" if self.call.arrays else ""
        say_once(
            ("not instrumented", name, reason),
            f"--check cannot look inside kernel {name}: {reason}. It runs as it is{seen}.",
        )

    def _say_untraced(self, kernel: CompiledKernel, plan: instrumented.Plan) -> None:
        if plan.has_notified:
            return
        plan.has_notified = True
        found = (
            kernel_lines.of(each, plan.program, self.call.line) for each in plan.code.unchecked
        )
        places = list(dict.fromkeys(sources.describe(lines[0]) for lines in found if lines))
        more = f", and at {len(places) - 1} more" if places[1:] else ""
        say(
            f"--check cannot trace some accesses of kernel {kernel.name} to an array, as with a "
            "pointer that is loaded from memory or that no pool knows, or with Numba's opt=False. "
            "Their bounds are not checked." + "".join(f"\n  {each}{more}" for each in places[:1])
        )

    def waiting(self, seconds: float) -> None:
        soonest = min(NOTICE_SECONDS, NOTICE_SECONDS_WITH_A_WATCHDOG)
        if seconds < soonest or self._has_notified or not (self._running and self._kernel):
            return
        has_watchdog = _has_watchdog(self.call.device.ordinal)
        limit = soonest if has_watchdog else NOTICE_SECONDS
        if seconds < limit:
            return
        self._has_notified = True
        unit = "second" if limit == 1 else "seconds"
        text = f"kernel {self._kernel.name} has not ended after {limit:g} {unit}."
        if self._running.plan.code.can_be_stopped:
            text += f" If it is in a loop, {remedies.interrupt()} stops it, and names that loop."
        if has_watchdog:
            text += (
                f" {self.call.device} drives a display, so its watchdog ends a kernel after a few "
                "seconds, and CUDA with it. A checked kernel is slower: try a smaller input."
            )
        say(text)

    def _read(self) -> KernelFault | RaceFinding | None:
        """Returns the finished launch's fault, after a notice of each write outside a view."""
        if (running := self._running) is None or (kernel := self._kernel) is None:
            return None
        plan, line = running.plan, self.call.line
        record = running.read(self.call.stream)
        self._give_back(running)
        if (fault := plan.code.fault(record)) is not None:
            plan.last_passed = None
            return decoding.finding_of(fault, kernel, plan, line)
        found = race_decoding.finding_of(record, kernel, plan, line)
        plan.last_passed = None if found else self._facts
        for stray in plan.code.strays(record, {a.pointer: a.address for a in kernel.arrays}):
            finding = decoding.finding_of_stray(stray, kernel, plan, line)
            if stray.has_been_inside:  # so it was no end pointer of the neighbouring allocation
                return finding
            if finding.target and finding.target.is_view:
                self.call.give_notice(
                    kernel_faults.outside_a_view(finding), topic=stray.place.lines
                )
        return found

    def verify(self) -> None:
        if finding := self._read():
            raise caught.error_of(finding, self.call.device)
        if self._redzones is not None:
            self._redzones.verify()
        if self._bug is not None:
            bug, self._bug = self._bug, None
            raise bug

    def raised(self, error: BaseException) -> None:
        self._bug = None
        offered.substitution = None  # an interrupt may have left it
        running, kernel = self._running, self._kernel
        if running is None or kernel is None or not isinstance(error, KeyboardInterrupt):
            return
        with contexts.bound(self.call.device.ordinal), driver.relaxed():
            if not running.stop(self.call.stream):
                self._running = None
                error.add_note(message_stack.note(self._why_not_stopped(running, kernel)))
            elif finding := self._read():
                caught.describe_interrupt(error, finding, self.call.device)

    def _why_not_stopped(
        self, running: instrumented.InstrumentedKernel, kernel: CompiledKernel
    ) -> str:
        text = (
            f"kernel {kernel.name} has not stopped. It may be at a barrier that some threads never "
            "reach, or behind other work. Only a restart ends a deadlock."
        )
        if (races := running.plan.code.races) is None:
            return f"{text} After one, {remedies.turn_on('races')} names such a barrier."
        site = races.last_barrier(running.peek(self.call.device.ordinal))
        lines = kernel_lines.of(site.lines, running.plan.program, self.call.line) if site else []
        return text + "".join(
            f" The last barrier reached was {sources.describe(e)}" for e in lines[:1]
        )
