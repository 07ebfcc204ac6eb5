"""Random programs leave the same values and identities, isolated or plain."""

import pytest

import programs
from shells import Shell

OBJECTS = """\
import collections, numpy as np
class Plain: pass
class Slotted: __slots__ = "a", "b"
l, d, s, o, p = [1, [2]], {0: [], 1: 1}, {1}, Plain(), Slotted()
q, od, dd = collections.deque([l], 3), collections.OrderedDict(a=d), collections.defaultdict(list)
t, ba, a, oa, r = (l, o), bytearray(b"ab"), np.arange(6.0), np.empty(3, object), None
v, ov = a[::2], oa[1:]
"""
ON_OBJECTS = [
    *("l.append({any})", "l[{n}] = {any}", "l.pop()", "l.reverse()", "l = [{any}, l]"),
    *("d[{n}] = {any}", "del d[{n}]", "d[{n}] = d.pop({n})", "d = dict(d)", "s ^= {{{n}}}"),
    *("o.a = {any}", "vars(o).pop('a')", "p.b = {any}", "p = Slotted()", "Plain.b = {any}"),
    *("q.append({any})", "q.rotate()", "od[{n}] = {any}", "od.move_to_end('a')"),
    *("dd[{n}].append({any})", "t = ({any}, t)", "t[0].append({n}) if type(t[0]) is list else 0"),
    *("ba.append({n})", "a[{n}] += 1", "v += 1", "v = a[{n}:]", "a = a + 1", "oa[{n}] = l"),
    *("ov[0] = d", "ov = oa[::-1]", "r = {any}", "r = l[{n}]", "r = d[{n}]"),
]
FRAMES = """\
import numpy as np, pandas as pd
df = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6], "c": [0.5, 1.5, 2.5], "d": list("xyz")})
clean, column, held = df.rename(columns=str.upper), df["b"], [df]
"""
ON_FRAMES = [
    *("clean.iloc[{n}, 0] = 9", "df.iloc[{n}, 0] += 1", "df.loc[df.b > 4, 'b'] = {n}"),
    *("column.iloc[{n}] = 7", "column = df['a']", "clean = df.rename(columns=str.upper)"),
    *("clean = df.set_index('a')", "clean = df[:]", "df['e{n}'] = df.a * 2", "df = df.copy()"),
    *("df.drop(columns='c', inplace=True)", "df.sort_values('b', ascending=False, inplace=True)"),
    *("held.append({any})", "df.loc[{n}, 'd'] = 'new'", "column.name = 'n{n}'", "df.sum()"),
]


@pytest.mark.stress
def test_containers_objects_and_views(size, capsys):
    shell, names = Shell(), "l d s o p q od dd t ba a oa v ov r".split()  # noqa: SIM905
    for seed in range(size(150, 3000)):
        programs.compare(shell, OBJECTS, ON_OBJECTS, names, seed)
    assert "gpumagic:" not in capsys.readouterr().err


@pytest.mark.stress
def test_frames(size, capsys):
    shell = Shell()
    for seed in range(size(80, 1500)):
        programs.compare(shell, FRAMES, ON_FRAMES, ["df", "clean", "column", "held"], seed)
    assert "gpumagic:" not in capsys.readouterr().err
