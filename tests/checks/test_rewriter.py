"""The rewriter, given PTX text directly."""

import pytest

from gpumagic import ptx
from gpumagic.ptx.shadow import Duty, Kind

pytestmark = pytest.mark.unforked
X, Y = ptx.Pointer(0), ptx.Pointer(1)


def instrument(body, before="", **options):
    text = f""".version 8.0\n.target sm_75\n.address_size 64\n{before}
    .shared .align 4 .b8 tile[64];
    .visible .entry k(.param .u64 x, .param .u64 y) {{
    .reg .b64 %x, %y, %a; .reg .b32 %r, %s; .reg .pred %p;
    ld.param.u64 %x, [x]; ld.param.u64 %y, [y];\n{body}\nret; }}"""
    return ptx.instrument(text, "k", ptx.Options([X, Y], **options))


def test_each_access_is_traced_to_its_array():
    code = instrument("add.s64 %a, %y, 8; ld.global.u32 %r, [%a]; st.global.u32 [%x+4], %r;")
    assert [(each.event, each.roots) for each in code.places] == [
        (ptx.Event.READ, (Y,)),
        (ptx.Event.WRITE, (X,)),
    ]
    assert not code.unchecked and code.races is None and "gpumagic_access" not in code.text


def test_a_loaded_pointer_is_unchecked_and_a_fixed_shared_address_needs_no_test():
    code = instrument(
        "ld.global.u64 %a, [%x]; ld.shared.u32 %r, [tile+60]; st.global.u32 [%a], %r;"
    )
    assert [each.roots for each in code.places] == [(X,), ()] and len(code.unchecked) == 1


def test_a_trap_and_a_loop_are_places_and_the_trap_is_gone():
    code = instrument("again: setp.eq.u32 %p, %r, 0; @%p bra again; trap;")
    assert [each.event for each in code.places] == [ptx.Event.LOOP, ptx.Event.TRAP]
    assert "trap;" not in code.text and code.can_be_stopped


@pytest.mark.parametrize(
    ("body", "before", "reason"),
    [
        ("call f, ();", ".extern .func f();", "linked in from elsewhere"),
        ("call %a, (), prototype;", "", "through a pointer"),
    ],
)
def test_what_cannot_be_followed_is_refused(body, before, reason):
    with pytest.raises(ptx.CannotInstrumentError, match=reason):
        instrument(body, before)


STORE = "st.global.u32 [%x+8], %s;"


@pytest.mark.parametrize(
    ("body", "recorded"),
    [
        ("ld.global.u32 %s, [%x];", [Kind.LOAD]),
        ("ld.global.u32 %s, [%y];", []),  # nothing writes y
        ("ld.global.u32 %r, [%x]; setp.eq.u32 %p, %r, 0;", []),
        ("ld.volatile.global.u32 %s, [%x];", []),
        ("ld.shared.u32 %r, [tile]; add.s32 %s, %r, 1;", [Kind.LOAD]),
        ("ld.shared.u32 %r, [tile]; selp.b32 %s, %r, 0, %p;", []),
        ("ld.shared.u32 %s, [tile]; @%p bra later; mov.u32 %s, 0; later:", []),
        ("ld.shared.u32 %s, [tile]; bra later; mov.u32 %s, 0; later:", [Kind.LOAD]),
        ("red.global.add.u32 [%x], 1; red.global.min.u32 [%x], 1;", [Kind.SUM, Kind.ATOMIC]),
    ],
)
def test_only_some_accesses_are_recorded_for_races(body, recorded):
    sites = instrument(body + STORE, races=True).races.sites
    assert [each.kind for each in sites if Duty.RECORD in each.duties] == [*recorded, Kind.STORE]


@pytest.mark.parametrize(
    ("body", "compares_blocks"),
    [
        ("membar.cta;", True),
        ("membar.gl;", False),
        ("atom.global.add.u32 %s, [%y], 1;", True),
        ("atom.global.add.u32 %r, [%y], 1; setp.eq.u32 %p, %r, 3;", False),
        ("ld.acquire.gpu.global.u32 %s, [%y];", False),
    ],
)
def test_a_protocol_that_may_reach_other_blocks_ends_their_comparison(body, compares_blocks):
    assert instrument(body + STORE, races=True).races.compares_blocks == compares_blocks
