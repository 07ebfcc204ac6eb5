"""A deep stack is folded around the user's own lines and each `forward`."""

import random

from gpumagic.faults import narration
from gpumagic.faults.history import ErrorRecord, Frame
from gpumagic.marks import folding, sources
from gpumagic.marks.sources import Line

KINDS = [("step", "mine.py"), ("forward", "/site-packages/a.py")]
KINDS += [(name, "/site-packages/a.py") for name in ("_call_impl", "wrapper", "run", "fit")] * 2


def test_random_stacks_keep_what_matters_and_unfold_again():
    for seed in range(300):
        chance = random.Random(seed)
        lines = [Line(*chance.choice(KINDS), n, "x", None) for n in range(chance.randrange(1, 60))]
        texts, whole = folding.folded(lines, 12), [sources.describe(each) for each in lines]
        wanted = [text for text in whole if "step" in text or "forward" in text]
        assert len(texts) <= 13 and texts[0] == whole[0]
        assert len(wanted) > 5 or set(wanted) <= set(texts)
        assert not any("_call_impl" in text or "wrapper" in text for text in texts[1:])
        shown = narration.unfolded(ErrorRecord(texts, stack=tuple(Frame(*each) for each in lines)))
        assert shown == [text for text in whole if text in shown] and set(wanted) <= set(shown)
