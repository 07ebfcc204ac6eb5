"""The probe that tests each access against its array, and skips a bad one."""

import functools
import math

from .. import accesses, axes, bounds, hoisting, strays
from ..accesses import Access
from ..dataflow import Dataflow
from ..results import Entry, Event, Place
from ..syntax import AXES_MARKER, Statement, Variable, unwrapped
from ..tracing import Local, Origin, Pointer, Root
from ..walker import Probe, Step, Walker


class Bounds(Probe):
    """Narrows an access's guard to `%gm_go`. A load that is skipped gives 0."""

    def __init__(self, walker: Walker) -> None:
        super().__init__(walker)
        self._tests = bounds.Tests(
            walker.result, walker.options.table_space, walker.variables, self.add
        )
        self._is_tested = False

    def begin(self) -> None:
        self._flow = functools.cache(lambda: Dataflow(self.walker.body))

    def before(self, step: Step) -> None:
        walker, statement, self._is_tested = self.walker, step.statement, False
        if statement.opcode == AXES_MARKER:
            origin = walker.trace().origin(statement, statement.operands[0])
            roots = tuple(origin.roots if origin else ())
            axes.write_test(statement, roots, self.add, walker.note)
            self._note_shape(statement, roots)
            step.replacement = lambda: None
            return
        if accesses.is_unseen(statement):
            walker.result.unchecked.append(statement.lines)
        tested: list[Access] = []
        for access in accesses.of(statement, walker.read):
            origin, needs_test = self._origin(statement, access)
            if needs_test:
                self._test(statement, access, origin)
                self.add(f"or.pred %gm_skip, %gm_bad, {'%gm_skip' if tested else '%gm_bad'};")
                tested.append(access)
        if not tested:
            return
        if tested[0].lanes:  # the whole warp makes the access, or none of it
            self.add("vote.sync.any.pred %gm_skip, %gm_skip, 0xFFFFFFFF;")
        self.add("not.pred %gm_go, %gm_skip;")
        if statement.guard:
            self.add(f"and.pred %gm_go, %gm_go, {statement.guard};")
        step.guard, self._is_tested = "%gm_go", True

    def after(self, step: Step) -> None:
        statement = step.statement
        if not self._is_tested or statement.operands[0][0] == "[":
            return
        for name in unwrapped(statement.operands[0]):
            if (found := statement.scope.find(name)) and found[1].size in (2, 4, 8):
                self.add(f"@%gm_skip mov.b{8 * found[1].size} {name}, 0;")

    def _note_shape(self, marker: Statement, roots: tuple[Root, ...]) -> None:
        """Keeps the shape of a variable that a marker indexes as a whole, and not by a view."""
        if len(roots) == 1 and isinstance(variable := roots[0], Variable):
            shape = axes.fixed_shape(marker, self._flow())
            if shape and math.prod(shape) * int(marker.modifiers[1]) == variable.size:
                self.walker.result.shapes.setdefault(variable, shape)

    def _origin(self, statement: Statement, access: Access) -> tuple[Origin | None, bool]:
        """Returns where an access comes from, and whether it needs a test."""
        walker, options = self.walker, self.walker.options
        if access.space == "shared" and options.trust_shared:
            return None, False
        address = statement.operands[access.operand]
        if bounds.is_plainly_inside(address, access, walker.module.variables):
            return None, False
        if (origin := walker.origin_of(statement, access)) is None:
            if statement.lines not in walker.result.unchecked:
                walker.result.unchecked.append(statement.lines)
            return None, True
        # A caller's local memory has no name here, nor has a parameter whose address is taken.
        is_unnamed = any(
            isinstance(root, Local)
            and (root.function != walker.function.name or root.variable.space != "local")
            for root in origin.roots
        )
        return origin, not (is_unnamed or any(root in options.trusted for root in origin.roots))

    def _test(self, statement: Statement, access: Access, origin: Origin | None) -> None:
        self._tests.write(statement, access, origin)
        roots = tuple(origin.roots) if origin else ()
        place = Place(
            access.event,
            statement.lines,
            roots,
            width=access.width,
            item=access.item,
            used=access.used,
            is_narrow=bool(roots) and access.is_narrow,
            is_idempotent=accesses.is_idempotent(statement),
            guarded=bool(statement.guard or access.length),
            related=functools.partial(hoisting.related_lines, statement, self.walker.body),
        )
        self._note(place)
        if origin and len(roots) == 1 and not access.length:
            self._test_inner_bounds(statement, access, origin)

    def _note(self, place: Place) -> None:
        """Adds the code that keeps a bad access, under the root that its test found nearest."""
        if not bounds.needs_choice(place.roots):
            return self.walker.note(place, "%gm_bad", "%gm_first")
        for position, root in enumerate(place.roots):
            self.add(bounds.with_guard("eq.u32", "%gm_bad", f"%gm_go, %gm_nearest, {position}"))
            self.walker.note(place._replace(nearest=root), "%gm_go", "%gm_first")

    def _test_inner_bounds(self, statement: Statement, access: Access, origin: Origin) -> None:
        (root,), options = origin.roots, self.walker.options
        is_guess = root in options.guesses
        if is_guess or (root in options.views and access.event is not Event.READ):
            assert isinstance(root, Pointer)
            self._tests.load_row(Entry(root, len(access.used), origin.rounding, is_inner=True))
            strays.write_test(self.walker.result, root, access, statement.guard, is_guess, self.add)
