"""A deep stack is folded around the user's own lines and each `forward`."""

import random

from gpumagic.core.report import Line
from gpumagic.faults import folding

KINDS = [("step", "mine.py"), ("forward", "/site-packages/a.py")]
KINDS += [(name, "/site-packages/a.py") for name in ("_call_impl", "wrapper", "run", "fit")] * 2


def test_random_stacks_keep_what_matters_in_order():
    for seed in range(300):
        chance = random.Random(seed)
        lines = [Line(*chance.choice(KINDS), n, "x", None) for n in range(chance.randrange(1, 60))]
        rows = folding.folded(lines, 13)
        shown = [row for row in rows if isinstance(row, Line)]
        wanted = [line for line in lines if line.function in ("step", "forward")]
        assert len(rows) <= 13 and rows[0] == lines[0]
        assert shown == [line for line in lines if line in shown]
        assert len(wanted) > 5 or set(wanted) <= set(shown)
        assert not any(line.function in ("_call_impl", "wrapper") for line in shown[1:])
