"""Seeded random expressions give the same bits in a kernel as in NumPy."""

import random

import numpy as np
import pytest

COUNT, EXPRESSIONS = 256, 25
TYPES = {
    "unsigned char": "u1",
    "short": "i2",
    "int": "i4",
    "unsigned": "u4",
    "long long": "i8",
    "unsigned long long": "u8",
    "__half": "f2",
    "float": "f4",
    "double": "f8",
}


def unsigned(a):
    return a.astype(f"u{a.itemsize}")


def toward_zero(a, b):
    return (a - np.fmod(a, b)) // b


def divisor(b):
    return (b & 63) + 1


ANY = {"{0} < {1} ? {0} : {1}": lambda a, b: np.where(a < b, a, b)}
# U is the unsigned type, since a signed overflow is undefined in C.
INTEGER = ANY | {
    "(U){0} + (U){1}": np.add,
    "(U){0} - (U){1}": np.subtract,
    "(U){0} * (U){1}": np.multiply,
    "{0} / (T)(({1} & 63) + 1)": lambda a, b: toward_zero(a, divisor(b)),
    "{0} % (T)(({1} & 63) + 1)": lambda a, b: np.fmod(a, divisor(b)),
    "{0} / 7 ^ {1}": lambda a, b: toward_zero(a, a.dtype.type(7)) ^ b,
    "{0} & ~{1} | 5": lambda a, b: a & ~b | 5,
    "{0} >> ({1} & 7)": lambda a, b: a >> (b & 7),
    "(U){0} << ({1} & 7)": lambda a, b: a << (b & 7),
    "(signed char){0} + ({0} >= {1})": lambda a, b: a.astype("i1").astype("i8") + (a >= b),
    "(long long)(float)({0} >> 9)": lambda a, b: (a >> 9).astype("f4").astype("i8"),
    "__popcll((U){0} & ~(U)0 >> (8 * (sizeof(U) - sizeof(T))))": lambda a, b: np.array(
        [int(each).bit_count() for each in unsigned(a)]
    ),
}
FLOAT = ANY | {
    "{0} + {1}": np.add,
    "{0} - {1}": np.subtract,
    "{0} * {1}": np.multiply,
    "(double){0} / (double){1}": lambda a, b: a.astype("f8") / b,
    "-{0}": lambda a, b: -a,
    "sqrt(fabs((double){0}))": lambda a, b: np.sqrt(abs(a.astype("f8"))),
    "floor((double){0})": lambda a, b: np.floor(a),
    "rint((double){0})": lambda a, b: np.rint(a),
    "(double)__double2half((double){0})": lambda a, b: a.astype("f2"),
    "(double)(int)fmax(-1e6, fmin((double){0}, 1e6))": lambda a, b: np.fmax(
        -1e6, np.fmin(a.astype("f8"), 1e6)
    ).astype("i4"),
}


def expression(chance, operations, inputs, depth):
    """Returns C source, and the values that NumPy gives for it."""
    if not depth:
        name = chance.choice(list(inputs))
        return name, inputs[name]
    form, compute = chance.choice(list(operations.items()))
    (left, a), (right, b) = (expression(chance, operations, inputs, depth - 1) for _ in range(2))
    return f"((T)({form.format(left, right)}))", compute(a, b).astype(a.dtype)


@pytest.mark.stress
@pytest.mark.parametrize("name", TYPES)
def test_random_expressions_agree_with_numpy(cp, size, name):
    kind = np.dtype(TYPES[name])
    for seed in range(size(1, 20)):
        chance, numbers = random.Random(f"{name} {seed}"), np.random.default_rng(seed)
        raw = np.frombuffer(numbers.bytes(3 * COUNT * kind.itemsize), kind).reshape(3, COUNT)
        values = (numbers.normal(size=(3, COUNT)) * 20).astype(kind) if kind.kind == "f" else raw
        operations = FLOAT if kind.kind == "f" else INTEGER
        inputs = dict(zip("abc", values, strict=True))
        with np.errstate(all="ignore"):
            cases = [expression(chance, operations, inputs, 3) for _ in range(EXPRESSIONS)]
        lines = "".join(f"out[{n * COUNT} + i] = {text};\n" for n, (text, _) in enumerate(cases))
        source = f"""#include <cuda_fp16.h>
        typedef {name} T; typedef unsigned {"long long" if kind.itemsize == 8 else "int"} U;
        extern "C" __global__ void k(const T* x, T* out) {{
            int i = threadIdx.x; T a = x[i], b = x[{COUNT} + i], c = x[{2 * COUNT} + i];
            {lines}
        }}"""
        # A fused multiply-add rounds once where NumPy rounds twice.
        kernel = cp.RawKernel(source, "k", options=("--fmad=false",))
        out = cp.zeros((EXPRESSIONS, COUNT), kind)
        kernel((1,), (COUNT,), (cp.asarray(values), out))
        for got, (text, wanted) in zip(out.get(), cases, strict=True):
            np.testing.assert_array_equal(got, wanted, f"seed {seed}: {text}")
