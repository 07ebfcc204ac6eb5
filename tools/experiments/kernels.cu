// Kernels without parameters. The simulator acts on their names, and a GPU on their bodies.

// Volatile, so that the compiler can neither foresee a fault nor fix it.
__device__ volatile unsigned long long unmapped = 16;
__device__ volatile int one = 1;
__device__ int words[4];

__device__ void spin(unsigned long long milliseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < milliseconds * 1000000);
}

extern "C" {

__global__ void spin_300() { spin(300); }

__global__ void spin_5000() { spin(5000); }

__global__ void noop() {}

__global__ void seldom_used() { words[0] = one; }

__global__ void passing_assert() { assert(one == 1); }

__global__ void fault_700_load() {
    words[0] = *(volatile int *)unmapped;
}

__global__ void fault_700_store() {
    *(volatile int *)unmapped = 1;
}

__global__ void fault_716_misaligned() {
    *(volatile int *)((char *)words + one) = 1;
}

__global__ void fault_710_assert() {
    assert(one == 0);
}

__global__ void fault_719_trap() {
    __trap();
}

}
