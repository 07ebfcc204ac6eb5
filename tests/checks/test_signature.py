"""Reading a kernel's parameters from its source."""

import random

import pytest

from gpumagic.libraries.signature import CType, read

pytestmark = pytest.mark.unforked

HEAD = 'extern "C" __global__ void f'
PLAIN = HEAD + "(float* x, int n) {}"


def shown(code, options=()):
    parameters = read(code, "f", options)
    return None if parameters is None else ", ".join(map(str, parameters))


@pytest.mark.parametrize(
    ("declared", "ctype", "stars", "name"),
    [
        ("float x", CType("f", 4), 0, "x"),
        ("const volatile double * const __restrict__ x", CType("f", 8), 1, "x"),
        ("float const*", CType("f", 4), 1, None),
        ("float x[]", CType("f", 4), 1, "x"),
        ("float x[][4]", CType("f", 4), 1, "x"),
        ("float *x[]", CType("f", 4), 2, "x"),
        ("unsigned", CType("u", 4), 0, None),
        ("unsigned n", CType("u", 4), 0, "n"),
        ("long unsigned long int", CType("u", 8), 0, None),
        ("short half", CType("i", 2), 0, "half"),
        ("std::size_t", CType("u", 8), 0, None),
        ("void* x", CType("V", 1), 1, "x"),
        ("const __half2* x", CType("f", 2, 2), 1, "x"),
        ("thrust::complex< double > z", CType("c", 16), 0, "z"),
        ("[[maybe_unused]] const __grid_constant__ uint3 v", CType("u", 4, 3), 0, "v"),
    ],
)
def test_a_parameter_is_read(declared, ctype, stars, name):
    (parameter,) = read(f"{HEAD}({declared}) {{}}", "f")
    assert (parameter.type, parameter.stars, parameter.name) == (ctype, stars, name)


@pytest.mark.parametrize("declared", ["", "void", " /* none */ "])
def test_no_parameters_is_not_the_same_as_unreadable(declared):
    assert read(f"{HEAD}({declared}) {{}}", "f") == ()


@pytest.mark.parametrize(
    "code",
    [
        f"// {HEAD}(int a) {{}}\n/* {HEAD}(int a) {{}} */ {PLAIN}",
        f"// continued \\\n{HEAD}(int a) {{}}\n{PLAIN}",
        f'const char* s = "__global__ void f(int a) {{ /*"; char c = \'"\'; {PLAIN}',
        f'const char* s = R"x(\n)" {HEAD}(int a) {{}} )x"; int big = 1\'000; {PLAIN}',
        f"\ufeff#define N 4\r\n{HEAD}(float* x, // in, out\r\n int /* a, b */ n)\r\n{{}}",
        'extern "C" { __global__ void f(float* x, int n) {} }',
        '#define N 64\nextern "C" __global__ void __launch_bounds__(N, (2)) f(float x[N], int n){}',
        f"{HEAD}(float*, int);\n{PLAIN}",
        f"{HEAD}f(int a) {{}} {PLAIN} __global__ void g(int f) {{ }}",
        f"#include <cupy/complex.cuh>\n#include <cuda_fp16.h>\n{PLAIN}",
        f"#if A\n#define B\n#endif\n{HEAD}(float* x, int n) {{\n#if B\nn++;\n#endif\n}}",
        f"typedef float real; template <class T> __device__ T g(T t) {{ return t; }} {PLAIN}",
    ],
)
def test_what_surrounds_a_signature_does_not_change_it(code):
    assert shown(code, ("-DM=3", "--std=c++17")) == "float* x, int n"


@pytest.mark.parametrize(
    "code",
    [
        "",
        "template <int N> __global__ void f(float* x) {}",
        "template <> __global__ void f<float>(float* x) {}",
        f"#define float double\n{PLAIN}",
        f"#define n n, int m\n{PLAIN}",
        f"#define f g\n{PLAIN}",
        f"#define MORE , int m\n{HEAD}(unsigned MORE) {{}}",
        f"#define MAKE(name) __global__ void name(int a) {{}}\n{PLAIN}",
        f'#include "mine.h"\n{PLAIN}',
        f"#include <mine.h>\n{PLAIN}",
        f"typedef float real; {HEAD}(real x) {{}}",
        f"typedef int size_t; {HEAD}(size_t n) {{}}",
        f"using half = float; {HEAD}(half x) {{}}",
        f"#define ALIAS(a) typedef float a;\nALIAS(half);\n{HEAD}(half x) {{}}",
        f"struct P {{ int a; }}; {HEAD}(P p, int n) {{}}",
        f"struct half {{ float a; }}; {HEAD}(half* p) {{}}",
        f"{PLAIN} __global__ void f(double* x) {{}}",
        f"#if 0\n{PLAIN}\n#endif",
        f"{HEAD}(float* x\n#ifdef N\n, int n\n#endif\n) {{}}",
        f"{HEAD}(float (*g)(int, int)) {{}}",
        f"{HEAD}(float& x) {{}}",
        f"{HEAD}(long double x) {{}}",
        f"{HEAD}(int n __attribute__((vector_size(16)))) {{}}",
        f"{HEAD}(int n, ...) {{}}",
        f"{HEAD}(int n,) {{}}",
    ],
)
def test_a_doubtful_signature_is_not_read(code):
    assert shown(code) is None


@pytest.mark.parametrize(
    "options",
    [
        ("-Dfloat=double",),
        ("-D", "float=double"),
        ("-DA=1,float=double",),
        ("--define-macro=float=double",),
        ("--pre-include=mine.h",),
        ("-include", "mine.h"),
    ],
)
def test_options_can_make_a_signature_doubtful(options):
    assert shown(PLAIN, options) is None


def test_a_source_is_read_once():
    assert read(PLAIN, "f") is read(PLAIN, "f")


@pytest.mark.parametrize(
    "piece", ["/* ", 'R"(', '"\\', "(", "[", "typedef ", "#if\n", "f(", "1'", "__global__ f(){"]
)
def test_long_runs_of_an_opener_end(piece):
    # Quadratic work on this much text would run into the suite's timeout.
    assert shown(f"{HEAD}({piece * 60_000}) {{}}") is None


@pytest.mark.stress
def test_damaged_sources_never_raise(size):
    chance = random.Random(7)
    pieces = [*"()[]{}<>,;*&#\"'\\\n\0é", "::", "/*", "//", 'R"(', "#if", "#define ", "#include"]
    pieces += [" f", " void ", " const ", " long ", "__global__ ", "__launch_bounds__", " half "]
    readable = 0
    for _ in range(size(4000, 200_000)):
        code = PLAIN
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(code) + 1)
            code = code[:at] + chance.choice(pieces) + code[at + chance.choice((0, 0, 1, 5)) :]
        readable += shown(code) is not None
    assert 0 < readable < size(4000, 200_000)
