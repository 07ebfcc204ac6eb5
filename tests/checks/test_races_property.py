"""--races against an exact happens-before oracle, on generated programs in random orders."""

import itertools
import random

import numpy as np
import pytest

import gpumagic as gm

NOTHING, LOAD, STORE, ADD, MAXIMUM, WARP_SYNC, BARRIER = range(7)
CONFLICTS = {(LOAD, STORE), (LOAD, ADD), (STORE, STORE), (STORE, ADD), (STORE, MAXIMUM)}
BLOCKS, THREADS, CELLS = 2, 64, 6  # the cells from CELLS on are in shared memory
# It runs a table with a row for each step, and each thread's operation and cell in it.
INTERPRETER = r"""
extern "C" __global__ void run(const int2* program, int steps, int* memory, int* seen) {
    __shared__ int shared[6];
    int me = blockIdx.x * blockDim.x + threadIdx.x, sum = 0;
    if (threadIdx.x < 6) shared[threadIdx.x] = 0;
    __syncthreads();
    for (int step = 0; step < steps; step++) {
        int2 what = program[step * gridDim.x * blockDim.x + me];
        int* p = what.y < 6 ? memory + what.y : shared + what.y - 6;
        switch (what.x) {
            case 1: sum += *p; break;
            case 2: *p = me * 100 + step; break;
            case 3: atomicAdd(p, 1); break;
            case 4: atomicMax(p, me); break;
            case 5: __syncwarp(); break;
            case 6: __syncthreads(); break;
        }
    }
    seen[me] = sum;
}"""


def generate(chance):
    """Returns a program. A few threads act, in the same warp, the same block, or another."""
    program = np.zeros((chance.randint(2, 10), BLOCKS * THREADS, 2), "i")
    actors = chance.sample([0, 1, 31, 32, 63, 64, 65, 127], chance.randint(2, 5))
    cells = chance.sample(range(2 * CELLS), chance.randint(1, 4))
    for row in program:
        if chance.random() < 0.4:
            row[:, 0] = chance.choice([WARP_SYNC, BARRIER, BARRIER])
            continue
        for thread in chance.sample(actors, chance.randint(1, 2)):
            row[thread] = (
                chance.choice([LOAD, LOAD, STORE, STORE, ADD, MAXIMUM]),
                chance.choice(cells),
            )
    return program


def has_a_race(program):
    """Whether two conflicting accesses have no barrier, or sync of their one warp, between them."""
    acts = np.argwhere((program[..., 0] >= LOAD) & (program[..., 0] <= MAXIMUM))
    for (early, one), (late, other) in itertools.combinations(acts, 2):
        (first, cell), (second, other_cell) = program[early, one], program[late, other]
        is_one_block = one // THREADS == other // THREADS
        if one == other or cell != other_cell or tuple(sorted((first, second))) not in CONFLICTS:
            continue
        between = set(program[early:late, 0, 0])
        if not is_one_block:
            if cell < CELLS:
                return True
        elif BARRIER not in between and not (WARP_SYNC in between and one // 32 == other // 32):
            return True
    return False


@pytest.mark.stress
def test_no_false_alarm_and_nearly_every_race(cp, request, size):
    machine = None if request.config.getoption("--gpu") else request.getfixturevalue("machine")
    gm.watch(races=True)
    chance, kernel = random.Random(1), cp.RawKernel(INTERPRETER, "run")
    memory, seen = cp.zeros(CELLS, "i"), cp.zeros(BLOCKS * THREADS, "i")
    counts = dict.fromkeys(itertools.product([False, True], repeat=2), 0)
    for seed in range(size(600, 20_000)):
        program = generate(chance)
        if machine is not None:
            machine.thread_order = seed
        try:
            kernel((BLOCKS,), (THREADS,), (cp.asarray(program), len(program), memory, seen))
            is_caught = False
        except gm.RaceError:
            is_caught = True
        counts[has_a_race(program), is_caught] += 1
    print(f"(racy, caught): {counts}")
    assert counts[False, True] == 0 and min(counts[False, False], counts[True, True]) > 150
    assert counts[True, True] >= 0.97 * (counts[True, True] + counts[True, False])
