"""Decodes what --races has recorded into a finding: its array, its lines and its threads."""

import itertools
from types import FrameType

from ..faults.findings import Participant, RaceFinding, Target
from ..libraries.substitution import CompiledKernel
from ..ptx.shadow import Actor, Divergence, Element, Kind, Race, Site
from . import decoding, kernel_lines
from .instrumented import Plan

_BARRIERS = (Kind.BARRIER, Kind.UNALIGNED_BARRIER)


def finding_of(
    record: bytes, kernel: CompiledKernel, plan: Plan, frame: FrameType | None
) -> RaceFinding | None:
    """Returns the finding in a launch's record, if it has one. `frame` has launched the kernel."""
    shadowing = plan.code.races
    if shadowing is None or (found := shadowing.finding(record)) is None:
        return None

    if isinstance(found, Divergence):
        pair, target = (found.first, found.second), None
    elif isinstance(found, Race):
        pair = found.first, found.second
        target = _target(found.element, found.second.site, kernel, plan)
    else:
        pair = found.store._replace(site=found.read), found.store
        target = _target(found.element, found.read, kernel, plan)

    def participant(actor: Actor, accessed: Target | None) -> Participant:
        site, block = actor.site, (actor.block, 0, 0)
        if kernel.grid:
            block = decoding.coordinates(actor.block, kernel.grid)
        candidates = itertools.chain([site.lines], shadowing.related.get(site, tuple)())
        is_read = site.kind is Kind.LOAD
        lines = decoding.lines_of_access(candidates, accessed, is_read, kernel, plan, frame)
        return Participant(site, lines, decoding.coordinates(actor.thread, kernel.block), block)

    barriers = [each.lines for each in shadowing.sites if each.kind in _BARRIERS]
    if pair[0].thread // 32 == pair[1].thread // 32:
        barriers += shadowing.warp_barriers
    return RaceFinding(
        kernel=kernel.name,
        record=found,
        first=participant(pair[0], target),
        second=participant(pair[1], target if isinstance(found, Race) else None),
        target=target,
        barriers=[line for each in barriers for line in kernel_lines.of(each, plan.program, frame)],
        spelling=kernel.spelling,
        is_cuda=bool(plan.program.source),
    )


def _target(element: Element, site: Site, kernel: CompiledKernel, plan: Plan) -> Target | None:
    if element.variable is not None:
        return decoding.in_variable(element.variable, element.offset, site.item, kernel, plan)
    written = plan.code.races.written if plan.code.races else []
    holders = [each for each in kernel.arrays if element.offset in (each.view or each.bounds)]
    if array := min(holders, key=lambda each: each.pointer not in written, default=None):
        return decoding.in_argument(array, element.offset, site.item)
    for variable, address in plan.code.in_place.items():
        if 0 <= element.offset - address < variable.size:
            return decoding.in_variable(variable, element.offset - address, site.item, kernel, plan)
    return None
