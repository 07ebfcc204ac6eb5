"""The sources of C++ extensions that build in seconds, since they use no header of PyTorch's."""

KERNELS = r"""
#include <cstdint>
__global__ void grayscale(const unsigned char* rgb, unsigned char* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = (rgb[i] + rgb[i + n] + rgb[i + 2 * n]) / 3;
}
template <int T> __global__ void product(float* a, float* b, float* c, int n, int limit) {
    __shared__ float left[T][T], right[T][T];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * T + y, column = blockIdx.x * T + x;
    float sum = 0;
    for (int k = 0; k < n; k += T) {
        left[y][x] = row < limit && k + x < n ? a[row * n + k + x] : 0;
        right[y][x] = k + y < n && column < n ? b[(k + y) * n + column] : 0;
        __syncthreads();
        for (int j = 0; j < T; j++) sum += left[y][j] * right[j][x];
        __syncthreads();
    }
    if (row < n && column < n) c[row * n + column] = sum;
}
static __global__ void reduce(const float* x, float* total, int n) {
    __shared__ float partial[32];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    partial[t] = i < n ? x[i] : 0;
    __syncthreads();
    for (int half = blockDim.x / 2; half; half /= 2) {
        if (t < half) partial[t] += partial[t + half];
        __syncthreads();
    }
    if (!t) atomicAdd(total, partial[0]);
}
__constant__ float weights[2];
struct Span { int n; float* data; };
namespace { __global__ void weigh(Span x, int which) { x.data[x.n] += weights[which]; } }
__global__ void bump(float* x, long at) { x[at] += 1; }
__global__ void last(const float* begin, const float* end, float* y) { *y = *begin + end[-1]; }
__global__ void spin(volatile float* x) { while (!*x); }
"""
# Each is a function of up to five integers, a to e.
FUNCTIONS = {
    "gray": "grayscale<<<(c + 31) / 32, 32>>>((uint8_t*)a, (uint8_t*)b, c);",
    "matmul": "product<4><<<dim3(2, 2), dim3(4, 4)>>>(F(a), F(b), F(c), d, e);",
    "total": "reduce<<<(c + d - 1) / d, d>>>(F(a), F(b), c);",
    "weighed": "float w[] = {2, 3}; cudaMemcpyToSymbol(weights, w, 8);"
    "weigh<<<1, 1>>>(Span{int(b), F(a)}, c);",
    "three": "for (long at : {0L, b, 1L}) bump<<<1, 1>>>(F(a), at);",
    "sized": "bump<<<b, c>>>(F(a), 0);",
    "with_its_own_check": "bump<<<1, 2048>>>(F(a), 0);"
    "if (auto error = cudaGetLastError()) return cudaGetErrorString(error);",
    "with_a_fallback": "bump<<<1, 2048>>>(F(a), 0);"
    "if (cudaGetLastError()) bump<<<1, 1>>>(F(a), 0);",
    "ends": "last<<<1, 1>>>(F(a), F(a) + b, F(c));",
    "explicit": "void* p[] = {&a, &b}; cudaLaunchKernel((void*)bump, 1, 1, p, 0, 0);",
    "cooperative": "void* p[] = {&a, &b}; cudaLaunchCooperativeKernel((void*)bump, 1, 1, p, 0, 0);",
    "configured": "cudaLaunchConfig_t config = {1, 1}; cudaLaunchKernelEx(&config, bump, F(a), b);",
    "on_a_stream": "bump<<<1, 1, 0, (cudaStream_t)c>>>(F(a), b);",
    "endless": "spin<<<1, 1>>>(F(a));",
}
BINDING = r"""
#include <Python.h>
#define BIND(name) extern "C" const char* name##_(long, long, long, long, long); \
    static PyObject* name##_call(PyObject*, PyObject* args) { \
        long v[5] = {}; const char* error; \
        if (!PyArg_ParseTuple(args, "l|llll", v, v + 1, v + 2, v + 3, v + 4)) return 0; \
        Py_BEGIN_ALLOW_THREADS error = name##_(v[0], v[1], v[2], v[3], v[4]); Py_END_ALLOW_THREADS \
        if (error) return PyErr_Format(PyExc_RuntimeError, "CUDA error: %s", error); \
        return PyLong_FromLong(7); }
#define ENTRY(name) {#name, name##_call, METH_VARARGS, #name "(a, /)\n--\n\nLaunches."},
#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
#define QUOTE(name) #name
#define TEXT(name) QUOTE(name)
BINDS
static PyMethodDef methods[] = {ENTRIES {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, TEXT(TORCH_EXTENSION_NAME), 0, -1, methods};
PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
"""


def sources(functions=FUNCTIONS):
    """Returns the C++ source of a module with those functions, and their CUDA source."""
    binds, entries = (" ".join(f"{m}({name})" for name in functions) for m in ("BIND", "ENTRY"))
    launchers = "".join(
        f'extern "C" const char* {name}_(long a, long b, long c, long d, long e)'
        f" {{ {body} return 0; }}\n"
        for name, body in functions.items()
    )
    cuda = f"#include <initializer_list>\n#define F(address) ((float*)(address))\n{launchers}"
    return BINDING.replace("BINDS", binds).replace("ENTRIES", entries), cuda
