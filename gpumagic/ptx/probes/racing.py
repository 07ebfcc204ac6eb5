"""The probe that hands each watched access to the judge, which compares it with earlier ones."""

import functools
import re
from collections.abc import Iterator

from .. import accesses, bounds, hoisting
from ..accesses import Access
from ..dataflow import Dataflow
from ..results import Event
from ..shadow import Duty, Kind, Site
from ..syntax import Statement, Variable, negated, unwrapped
from ..tracing import Root, number
from ..walker import Probe, Step, Walker
from . import judge, roles

_MOST_BYTES = 16  # of one access that are watched
_PARAMETERS = "gr_word, gr_address, gr_low, gr_high, gr_taint"


class Races(Probe):
    """Watches shared memory, and the global arrays that the kernel writes to."""

    def __init__(self, walker: Walker) -> None:
        super().__init__(walker)
        assert walker.result.races is not None
        self._shadowing = shadowing = walker.result.races
        writes = [roots for _, a, roots in self._all_accesses() if a.event is not Event.READ]
        written = {root for roots in writes for root in roots or walker.options.pointers}
        shadowing.written = [each for each in walker.options.pointers if each in written]
        for variable, address in walker.result.in_place.items():
            if variable in written:
                shadowing.written_variables.append(range(address, address + variable.size))
        self._watched = written | set(walker.options.overlapping)
        self._has_calls = False
        for _, access, roots in self._all_accesses():
            spaces = self._spaces(access, roots)
            if "shared" in spaces:
                shadowing.shared_item = min(shadowing.shared_item, access.item)
            if "global" in spaces:
                shadowing.global_item = min(shadowing.global_item, access.item)

    def _all_accesses(self) -> Iterator[tuple[Statement, Access, list[Root]]]:
        for statement in self.walker.statements:
            for access, roots in self._accesses(statement):
                yield statement, access, roots

    def _accesses(self, statement: Statement) -> Iterator[tuple[Access, list[Root]]]:
        """Yields a statement's accesses with their arrays, which are none if it may reach any."""
        for access in accesses.of(statement, ()):
            is_compilers = access.space == "shared" and self.walker.options.trust_shared
            is_a_copys_source = statement.opcode == "cp" and access.event is Event.READ
            if (
                access.space in ("local", "const")
                or access.lanes
                or is_compilers
                or is_a_copys_source
            ):
                continue
            origin = self.walker.origin_of(statement, access)
            if origin or access.space != "shared" or access.event is Event.READ:
                yield access, origin.roots if origin else []
            else:
                yield access, list(self._shadowing.shared)

    def _spaces(self, access: Access, roots: list[Root]) -> set[str]:
        """Returns the spaces in which the access may reach a cell."""
        if not roots:
            return {access.space} if access.space else {"shared", "global"}
        spaces = {bounds.space_of(each) for each in roots if each in self._watched}
        return (spaces & {"global"}) | ({"shared"} & set(map(bounds.space_of, roots)))

    def begin(self) -> None:
        self._flow = flow = Dataflow(self.walker.body)
        self._updates: set[Statement] = set()
        for store in (each for each in self.walker.body if each.opcode == "st"):
            if loads := roles.loads_updated_by(store, flow):
                self._updates.update([store, *loads])
        self.add(".reg .b64 %gr_low, %gr_high; .reg .b16 %gr_half;")

    def before(self, step: Step) -> None:
        body = self.walker.body
        for access, roots in self._accesses(step.statement):
            spaces = self._spaces(access, roots)
            site = self._site(step, access, roots, spaces) if spaces else None
            if site and site.duties and (site_number := self._shadowing.number_of(site)):
                self._call(step, access, site, site_number)
                related = functools.partial(hoisting.related_lines, step.statement, body)
                self._shadowing.related.setdefault(site, related)

    def _site(self, step: Step, access: Access, roots: list[Root], spaces: set[str]) -> Site:
        statement, shadowing = step.statement, self._shadowing
        kind = {Event.READ: Kind.LOAD, Event.WRITE: Kind.STORE}.get(access.event, Kind.ATOMIC)
        if kind is Kind.ATOMIC and not {"add", "inc", "dec"}.isdisjoint(statement.modifiers):
            kind = Kind.SUM
        is_update, duties = statement in self._updates, Duty(0)
        if self._is_recorded(step, kind, roots):
            duties |= Duty.RECORD
            if kind is Kind.STORE and (is_update or access.item > 8):
                duties |= Duty.NEVER_EQUAL
        if shadowing.tracks_unwritten and kind is Kind.LOAD:
            duties |= Duty.FIND_UNWRITTEN if "shared" in spaces else 0
        elif shadowing.tracks_unwritten and not _keeps_what_was_there(statement):
            duties |= Duty.MARK_WRITTEN
        address = statement.operands[access.operand]
        indices = roles.indices_in(statement, address, self._flow, self.walker.is_in_kernel)
        touched = self._touched(statement, access)
        lines = self.walker.lines_of(statement)
        return Site(kind, lines, duties, touched, access.item, is_update, frozenset(indices))

    def _is_recorded(self, step: Step, kind: Kind, roots: list[Root]) -> bool:
        statement, flow = step.statement, self._flow
        if roles.is_volatile(statement) or roles.reach_of(statement, flow):
            return False
        if not (self._shadowing.compares_blocks or self._shadowing.needs_order_in_blocks):
            return False
        if kind is not Kind.LOAD:
            return True
        if roles.only_decides(statement, flow):
            return False
        is_of_a_variable = any(isinstance(each, Variable) for each in roots)
        body = self.walker.body
        return not (
            is_of_a_variable and roles.may_be_invented(statement, step.position, body, flow)
        )

    def _touched(self, statement: Statement, access: Access) -> int:
        """Returns a bit for each byte that matters. The optimiser adds lanes that nothing reads."""
        lane = (1 << access.item) - 1
        if access.event is not Event.READ:
            return (1 << min(access.width, _MOST_BYTES)) - 1
        names = enumerate(unwrapped(statement.operands[0]))
        touched = sum(lane << n * access.item for n, name in names if name in self.walker.read)
        return touched % (1 << _MOST_BYTES) or lane % (1 << _MOST_BYTES)

    def _call(self, step: Step, access: Access, site: Site, site_number: int) -> None:
        statement, skip, self._has_calls = step.statement, f"gr_judged_{step.position}", True
        if step.guard:
            self.add(f"@{negated(step.guard)} bra {skip};")
        bounds.load_address(statement, access, self.walker.variables, self.add)
        if access.space == "shared":
            self.add("cvta.shared.u64 %gm_address, %gm_address;")
        self.add(
            "{ .param .b64 gr_word, gr_address, gr_low, gr_high; .param .b32 gr_taint, gr_result;"
        )
        if site.kind is Kind.STORE and Duty.NEVER_EQUAL not in site.duties:
            self._pack_value(statement, access)
            self.add("st.param.b64 [gr_low], %gr_low; st.param.b64 [gr_high], %gr_high;")
        if site.kind is not Kind.LOAD:
            self.add("st.param.b32 [gr_taint], %gr_taint;")
        self.add(
            f"or.b64 %gm_wide, %gr_me, {site_number}; st.param.b64 [gr_word], %gm_wide;\n"
            f"st.param.b64 [gr_address], %gm_address;\n"
            f"call (gr_result), {judge.ACCESS}, ({_PARAMETERS});\n"
            f"ld.param.b32 %gr_taint, [gr_result]; }}\n{skip}:"
        )

    def _pack_value(self, statement: Statement, access: Access) -> None:
        """Leaves a store's bytes in two registers. A copy's are unknown, so all count as equal."""
        self.add("mov.u64 %gr_low, 0; mov.u64 %gr_high, 0;")
        lanes = unwrapped(statement.operands[1]) if statement.opcode == "st" else []
        for position, lane in enumerate(lanes[: _MOST_BYTES // access.item]):
            found = statement.scope.find(lane)
            if found is None:
                bits = re.fullmatch(r"0[fdFD]([0-9A-Fa-f]+)", lane)
                self.add(f"mov.b64 %gm_wide, {int(bits[1], 16) if bits else number(lane) or 0:#x};")
            elif found[1].size == 2:
                self.add(f"mov.b16 %gr_half, {lane}; cvt.u64.u16 %gm_wide, %gr_half;")
            elif found[1].size == 4:
                self.add(f"mov.b32 %gr_x, {lane}; cvt.u64.u32 %gm_wide, %gr_x;")
            else:
                self.add(f"mov.b64 %gm_wide, {lane};")
            half, start = divmod(8 * position * access.item, 64)
            target = "%gr_high" if half else "%gr_low"
            self.add(f"bfi.b64 {target}, %gm_wide, {target}, {start}, {8 * access.item};")

    def declarations(self) -> list[str]:
        result = self.walker.result
        writer = judge.Judge(
            self._shadowing, self.walker.options.table_space, 16 * len(result.entries)
        )
        functions = [writer.access()] if self._has_calls else []
        functions += [writer.barrier()] if self._shadowing.checks_barriers else []
        return [writer.sites(), *functions]


def _keeps_what_was_there(statement: Statement) -> bool:
    """Whether it is an atomic whose result is unwritten if its target was, as for a sum."""
    return not {"add", "inc", "dec", "min", "max"}.isdisjoint(statement.modifiers)
