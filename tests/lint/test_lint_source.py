"""Which launches in CUDA source are findings. `bad` kernels must be, and no others."""

import random
import re

import pytest

from gpumagic.core.errors import UsageError
from gpumagic.lint.finder import find_unchecked

pytestmark = pytest.mark.unforked

SHORTHAND = {
    "@ok": "ok<<<1, 2>>>(x)",
    "@bad": "bad<<<1, 2>>>(x)",
    "@check": "C10_CUDA_KERNEL_LAUNCH_CHECK()",
}
CASES = {
    "checked": "@ok; @check;",
    "older name": "@ok; TORCH_CUDA_KERNEL_LAUNCH_CHECK();",
    "unchecked": "@bad;",
    "intervening statement": "@bad; other(); @check;",
    "check in the next function": "@bad; } void g() { @check;",
    "arrow in configuration": "bad<<<p->n, 1>>>(x);",
    "shift in configuration": "bad<<<n>>1, 1>>>(x);",
    "cast in configuration": "bad<<<static_cast<int>(n), 1>>>(x);",
    "commented-out checks": "@bad; // @check;\n /* @check; */",
    "check in a string": '@bad; puts("@check;");',
    "conditional check": "@bad; if (debug) @check;",
    "short-circuited check": "@bad; if (debug && cudaGetLastError()) fail();",
    "check in a stored lambda": "@bad; auto later = [] { @check; };",
    "two on a line": "@bad; @ok; @check;",
    "parenthesis on the next line": "bad<<<1, 2>>>\n(x);",
    "semicolon on the next line": "@bad\n; @ok\n; @check;",
    "spaced chevrons": "bad << <1, 2 >> > (x);",
    "launch in comments": "// @ok;\n /* @ok; */ // continued \\\n @ok;",
    "launch in strings": 'puts("\\" @ok;"); puts(R"x(\n)" @ok;\n)x");',
    "parenthesis in a string": 'ok<<<1, 2>>>("("); @check; bad<<<1, 2>>>("(");',
    "character literals": "f('\"', '(', '\\''); @bad;",
    "digit separators": "n = 1'000; @bad;",
    "nested templates": "A<B<C<int>>> a; bad<A<B<int>>><<<1, 2>>>(a);",
    "stream operator": "operator<<<T>(out, x); operator<< <T>(out, x);",
    "wrapped last error": "@ok; CHECK(cudaGetLastError()); @ok; CHECK(::cudaPeekAtLastError());",
    "tested last error": "@ok; if (cudaGetLastError() != cudaSuccess) fail();",
    "returned last error": "@ok; return cudaGetLastError();",
    "stored and tested": "@ok; cudaError_t e = cudaGetLastError(); if (e != cudaSuccess) fail();",
    "declared, stored, tested": "@ok; cudaError_t e; e = cudaGetLastError(); CHECK(e);",
    "stored and forgotten": "@bad; auto e = cudaGetLastError(); } void g(int e) {",
    "stored and overwritten": "@bad; e = cudaGetLastError(); e = other(); CHECK(e);",
    "discarded": "@bad; cudaGetLastError(); @bad; (void)cudaGetLastError();",
    "wait, then check": "@ok; cudaDeviceSynchronize(); CHECK(cudaGetLastError());",
    "wait alone": "@bad; CHECK(cudaDeviceSynchronize());",
    "body of an if": "if (a) @ok; @check; if (a) @bad; else @check;",
    "body of a loop": "for (;;) @ok; @check; while (a) @bad;",
    "branches share a check": "if (a) { @ok; } else if constexpr (b) @ok; else { @ok; } @check;",
    "early return": "if (a) { @bad; return; } @check;",
    "switch": "switch (a) { case A::b: @ok; break; case 1: { @ok; } break; default: @ok; } @check;",
    "fall through": "switch (a) { case 0: @bad; case 1: @ok; } @check;",
    "break skips the check": "for (;;) { if (a) { @bad; break; } @check; }",
    "continue skips the check": "for (;;) { if (a) { @bad; continue; } @check; }",
    "try": "try { @ok; } catch (...) { other(); } @check;",
    "lambda argument": "ok<<<1, 2>>>([=] __device__ (int i) { f(i); }); @check;",
    "dispatch": "EACH(t, [&] { @ok; @check; }); EACH(t, [&] { @ok; }); @check; f([&] { @bad; });",
    "stored lambda": "auto later = [&] { @bad; }; @check;",
    "statements as arguments": "EACH(t, @ok; @check;); EACH(t, @bad; other(););",
    "macro without semicolon": "\n#define RUN(x) @bad\n@check;",
    "macro with a check": "\n#define RUN(x) do { \\\n @ok; \\\n @check; } while (0)\nRUN(1);",
    "macro checked by its user": "\n#define RUN(x) @ok\nRUN(1); @check;",
    "macro unchecked by its user": "\n#define bad(x) @ok;\nbad(1)\nother(); @check;",
    "function named as a macro": "\n#define RUN(x) @ok\nvoid RUN(int); RUN(1); @check;",
    "macro that checks": "\n#define OK() do { CHECK(cudaGetLastError()); } while (0)\n@ok; OK();",
    "macro that may check": "\n#if A\n#define OK @check\n#else\n#define OK\n#endif\n@bad; OK;",
    "wrapper": "\n#define W(x) do { x; @check; } while (0)\nW((@ok)); @bad; W((@ok)); W({ @ok; });",
    "variadic wrapper": "\n#define W(s, ...) __VA_ARGS__; @check\nW(1, @ok); W((@bad), 1);",
    "wrapper that quotes": "\n#define W(x) (x); CHECK(cudaGetLastError(), #x)\nW((@ok));",
    "wrapper of a wrapper": "\n#define W(x) x; @check\n#define V(y) W(y)\nV((@ok));",
    "wrapper that checks first": "\n#define W(x) @check; x\nW((@bad));",
    "may wrap": "\n#if A\n#define W(x) x\n#else\n#define W(x) x; @check\n#endif\nW(@bad);",
    "unknown wrapper": "W((@bad));",
    "branches of #if": "\n#if A\n@ok;\n#elif B\n@ok;\n#else\n@ok;\n#endif\n@check;",
    "check under #ifdef": "@bad;\n#ifdef DEBUG\n@check;\n#endif\n",
    "check in every #if branch": "@ok;\n#if A\n@check;\n#else\n@check;\n#endif\n",
    "dead code": "\n#if 0\n@ok; don't\n#if A\n@ok;\n#endif\n#else\n@bad;\n#endif\n",
    "brace opened twice": "\n#if A\nif (a) {\n#else\n@bad; if (b) {\n#endif\n@ok; } @check;",
    "optional else": "if (a) @ok;\n#if A\nelse if (b) @ok;\n#endif\nelse @ok; @check;",
    "silenced": "@ok; // gpumagic: ignore\n@bad;\n// gpumagic: ignore\n@ok;\n@bad;",
    "one comment, one finding": "@ok; @bad; // gpumagic: ignore\n",
    "silenced on its last line": "ok<<<1, 2>>>(\nx); /* gpumagic: ignore */",
    "silencer in a string": 'bad<<<1, 2>>>("gpumagic: ignore");',
}


def expand(text):
    return re.sub("|".join(SHORTHAND), lambda match: SHORTHAND[match[0]], text)


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize("body", CASES.values(), ids=CASES)
def test_exactly_the_unchecked_launches_are_found(body, newline):
    source = expand(f"namespace n {{ void f() {{ {body}\n}} }}").replace("\n", newline)
    expected = [match.start() for match in re.finditer("(?<!define )bad", source)]
    assert [finding.offset for finding in find_unchecked(source)] == expected


@pytest.mark.parametrize(
    ("body", "findings"),
    [
        ("cudaLaunchKernel(k, g, b, args);", 1),
        ('k<<<1, 1>>>(); getLastCudaError("k failed");', 0),
        ('k<<<1, 1>>>(); printLastCudaError("k failed");', 0),
        ("(void)cudaLaunchCooperativeKernel(k, g, b, args);", 1),
        ("auto e = cudaLaunchKernel(k, g, b, args);", 1),
        ("auto e = cudaLaunchKernel(k, g, b, args); CHECK(e);", 0),
        ("cudaLaunchKernel(k, g, b, args); @check;", 0),
        ("CHECK(cudaLaunchKernel(k, g, b, args));", 0),
        ("return ::cudaLaunchKernel(k, g, b, args);", 0),
        ("extern cudaError_t cudaLaunchKernel(const void* k);", 0),
    ],
)
def test_a_launch_function_needs_its_status_checked(body, findings):
    assert len(find_unchecked(expand(f"void f() {{ {body} }}"))) == findings


def test_a_discarded_last_error_has_its_own_message():
    [finding] = find_unchecked(expand("@bad; cudaGetLastError();"))
    assert "last error that is not always checked" in finding.message


MANY = 10_000


@pytest.mark.parametrize(
    ("source", "findings"),
    [
        pytest.param("k<<<1,1>>>();" * MANY, MANY, id="one line"),
        pytest.param("k<<<(" * MANY, MANY, id="never closed"),
        pytest.param("><<<" * MANY, MANY, id="templates never opened"),
        pytest.param("if (a) k<<<1,1>>>(); else " * MANY + ";", MANY, id="else if"),
        pytest.param("#if A\nk<<<1,1>>>();\n#elif B\n#endif\n" * MANY, MANY, id="#if"),
        pytest.param("k<<<1,1>>>(); e = cudaGetLastError();" * MANY, 1, id="stored"),
        pytest.param("k<<<" + "(" * MANY * 5 + "]" * MANY * 5, 1, id="mismatched"),
        pytest.param("k<<<" + 'R"(' * MANY * 20, 1, id="raw strings"),
        pytest.param("k<<<" + "/* " * MANY * 20, 1, id="comments"),
        pytest.param("k<<<1,1>>>();// gpumagic: ignore\n" * MANY, 0, id="silenced"),
    ],
)
def test_input_that_would_stall_a_quadratic_search_is_read(source, findings):
    assert len(find_unchecked(source)) == findings


@pytest.mark.parametrize("opener", ["{", "if (a) ", "f([] {", "\n#if A\n;", "if ([] {"])
def test_absurd_nesting_is_refused(opener):
    with pytest.raises(UsageError, match="nested more than 100 deep"):
        find_unchecked(opener * 2000 + expand("@bad;"))


@pytest.mark.stress
def test_damaged_source_gives_findings_that_point_into_it(size):
    chance = random.Random(0)
    pieces = re.findall(r"\n#\w+|@?\w+|<<<|\s|.", " ".join(CASES.values()))
    pieces += ["cudaLaunchKernel(", "_Pragma(", "[[", "do ", "case "] * 5
    total = 0
    for _ in range(size(2000, 100_000)):
        source = expand("".join(chance.choices(pieces, k=chance.randrange(60))))
        offsets = [finding.offset for finding in find_unchecked(source)]
        assert offsets == sorted(offsets), source
        assert all(0 <= offset < len(source) for offset in offsets), source
        total += len(offsets)
    assert total > 500
