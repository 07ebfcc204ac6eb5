"""The check inside a kernel: an instrumented copy is launched in its place."""

import functools
from collections.abc import Callable

from .. import ptx
from ..backends.cuda import contexts, driver
from ..core import codes
from ..core.errors import LaunchError
from ..core.notices import say, say_once
from ..libraries import recognise
from ..libraries.hook_points import Kind, Launch
from ..libraries.substitution import CompiledKernel, diversion
from ..marks import sources
from . import instrumented, kernel_errors, kernel_lines
from .check import Check, Trigger
from .redzones import Redzones

NOTICE_SECONDS = 5.0
# The watchdog of a GPU that drives a display can end a kernel after 2 seconds.
NOTICE_SECONDS_WITH_A_WATCHDOG = 1.0
_REFUSALS = (*codes.REFUSED_LAUNCH, codes.COOPERATIVE_LAUNCH_TOO_LARGE)


@functools.cache
def _has_watchdog(gpu: int) -> bool:
    key = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT
    return bool(driver.call("cuDeviceGetAttribute", key, driver.call("cuDeviceGet", gpu)))


class Inside(Check[Launch]):
    """Raises what the copy has recorded. Where there can be no copy, the redzones stand in."""

    kind, triggers = Kind.KERNEL, (Trigger.CHECK,)
    _kernel: CompiledKernel | None = None
    _copy: instrumented.InstrumentedKernel | None = None  # while its launch may be running
    _redzones: Redzones | None = None
    _bug: Exception | None = None  # held, since the library's launch is not to fail of it
    _has_notified = False

    def prepare(self) -> bool:
        if self.call.details.can_be_substituted():
            return not self.call.is_captured
        if version := self.call.details.needed_version:
            self._say_unchecked(f"that needs {version}")
        return False

    def launch(self, original: Callable[[], object], finish: Callable[[], object]) -> object:
        try:
            diversion.launch = self.call.details
            diversion.choose, diversion.finish = self._choose, finish
            try:
                return self.call.details.make(original)
            except Exception as error:
                code = recognise.cuda_code(error)
                if self._copy is None or self._kernel is None or code not in _REFUSALS:
                    raise
            # The driver refused the copy, so nothing has run. It may refuse the original too.
            self._copy.plan.give_back(self._copy)
            self._copy, diversion.choose = None, None
            self._fill_redzones()
            result = original()
            reason = f"its copy could not be launched: {codes.headline(code)}"
            instrumented.remember(self._kernel, self.call.device.ordinal, reason)
            self._say_unchecked(reason)
            return result
        finally:
            diversion.launch = diversion.choose = diversion.finish = None

    def _choose(self, describe: Callable[[], CompiledKernel]) -> object:
        try:
            try:
                return self._take_copy(describe())
            except ptx.CannotInstrumentError as reason:
                self._say_unchecked(str(reason))
                self._fill_redzones()
        except Exception as error:
            self._bug = error
        return None

    def _take_copy(self, kernel: CompiledKernel) -> object:
        self._kernel, gpu = kernel, self.call.device.ordinal
        plan = instrumented.plan_of(kernel, gpu)
        self._facts = kernel.grid, [each.bounds for each in kernel.arrays]
        if kernel.is_timed and self._facts == plan.last_passed:
            self.waits = False
            return None
        if plan.code.unchecked:
            self._say_untraced(kernel, plan)
            self._fill_redzones()
        try:
            copy = self._prepared(plan, kernel)
        except LaunchError as error:
            if error.code != codes.INVALID_CONTEXT:
                raise
            with contexts.bound(gpu):  # a new thread has no context until it launches
                copy = self._prepared(plan, kernel)
        self._copy = copy
        return copy.launchable

    def _prepared(
        self, plan: instrumented.Plan, kernel: CompiledKernel
    ) -> instrumented.InstrumentedKernel:
        copy = plan.take(kernel)
        try:
            copy.prepare(kernel, self.call.stream)
        except LaunchError:
            plan.give_back(copy)
            raise
        return copy

    def _fill_redzones(self) -> None:
        redzones = Redzones(self.call)
        self._redzones = redzones if redzones.fill() else None

    def _say_unchecked(self, reason: str) -> None:
        name = ptx.demangled(self.call.details.name)
        say_once(
            ("not instrumented", name, reason),
            f"--check cannot look inside kernel {name}: {reason}. It runs as it is, and only a "
            "write just past a new CuPy array is seen.",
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
            "pointer that is loaded from memory or passed as a number, or with Numba's opt=False. "
            "Their bounds are not checked." + "".join(f"\n  {each}{more}" for each in places[:1])
        )

    def waiting(self, seconds: float) -> None:
        soonest = min(NOTICE_SECONDS, NOTICE_SECONDS_WITH_A_WATCHDOG)
        if seconds < soonest or self._has_notified or not (self._copy and self._kernel):
            return
        has_watchdog = _has_watchdog(self.call.device.ordinal)
        limit = soonest if has_watchdog else NOTICE_SECONDS
        if seconds < limit:
            return
        self._has_notified = True
        unit = "second" if limit == 1 else "seconds"
        text = f"kernel {self._kernel.name} has not ended after {limit:g} {unit}."
        if self._copy.plan.code.can_be_stopped:
            text += " Ctrl-C stops it, and names the loop that it is in."
        if has_watchdog:
            text += (
                f" {self.call.device} drives a display, so its watchdog ends a kernel after a few "
                "seconds, and CUDA with it. A checked kernel is slower: try a smaller input."
            )
        say(text)

    def _read(self, copy: instrumented.InstrumentedKernel) -> ptx.Fault | None:
        fault = copy.read(self.call.stream)
        self._copy = None
        copy.plan.last_passed = None if fault else self._facts
        copy.plan.give_back(copy)
        return fault

    def verify(self) -> None:
        if (copy := self._copy) and self._kernel and (fault := self._read(copy)):
            raise kernel_errors.error_of(fault, self._kernel, copy.plan, self.call)
        if self._redzones is not None:
            self._redzones.verify()
        if self._bug is not None:
            bug, self._bug = self._bug, None
            raise bug

    def raised(self, error: BaseException) -> None:
        self._bug = None
        diversion.launch = diversion.choose = diversion.finish = None
        copy, kernel = self._copy, self._kernel
        if copy is None or kernel is None or not isinstance(error, KeyboardInterrupt):
            return
        with contexts.bound(self.call.device.ordinal), driver.relaxed():
            if not copy.stop(self.call.stream):
                self._copy = None
                error.add_note(
                    f"note: kernel {kernel.name} has not stopped. It may be at a barrier that some "
                    "threads never reach, or behind other work. Only a restart ends a deadlock."
                )
            elif fault := self._read(copy):
                kernel_errors.describe_interrupt(error, fault, kernel, copy.plan, self.call)
