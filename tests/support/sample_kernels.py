"""Small CuPy kernels without parameters, which spin, print or fault."""

import functools


@functools.cache
def _kernel(name, body=""):
    import cupy

    return cupy.RawKernel(f'extern "C" __global__ void {name}() {{\n{body}\n}}', name)


def noop(name="noop"):
    return _kernel(name)


def spin(ms):
    return _kernel(
        f"spin_{ms}",
        f"""unsigned long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        while (now - start < {ms} * 1000000ULL);""",
    )


def illegal_address():
    return _kernel("fault_700", "*(volatile int *)16 = 1;")


def failed_assert():
    return _kernel("fault_710", "int i = threadIdx.x;\nassert(i < 0);")


def say(word):
    return _kernel(f"say_{word}", f'printf("{word}\\n");')


def unwatched(kernel):
    """The same kernel as if it had been made before gpumagic was loaded."""
    import cupy

    return cupy._core.RawKernel(kernel.code, kernel.name)


def run(kernel):
    """Launch one thread on the current stream."""
    kernel((1,), (1,), ())
