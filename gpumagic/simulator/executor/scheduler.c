/* Runs a launch: gives each thread its turn, lets waiting ones go on, and checks their accesses. */
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ILLEGAL_ADDRESS = 700, ASSERT = 710, ILLEGAL_INSTRUCTION = 715, MISALIGNED = 716 };
enum { BARRIERS = 16, TURNS = 256, MOST_STACK = 512 << 10, MOST_ASSERTS = 1024, GARBAGE = 0xCD };
enum { RESIDENT_WITH_A_SEED = 4 };

struct Call {
    const Function *function;
    u32 base, frame, resume;
};

struct Block {
    Thread *threads;
    char *shared;
    u32 alive, arrived[BARRIERS];
};

struct State {
    struct Block *blocks;
    u32 resident, threads, failed_asserts;
    u64 next_block, clock, random;
    const u64 *last_region;
    FILE *printed, *asserts;
    size_t printed_size, asserts_size;
    jmp_buf failure;
};

void ptx_fail(Thread *t, u32 code) {
    if (!t->launch->fault) t->launch->fault = code;
    longjmp(t->launch->state->failure, 1);
}

static void check(Thread *t, u64 address, u64 size, u64 start, u64 end) {
    if (address & (size - 1)) ptx_fail(t, MISALIGNED);
    if (address < start || address >= end || size > end - address) ptx_fail(t, ILLEGAL_ADDRESS);
}

void *ptx_global(Thread *t, u64 address, u64 size) {
    Launch *launch = t->launch;
    const u64 *region = launch->state->last_region;
    if (address < region[0] || address >= region[1]) {
        u32 low = 0, high = launch->region_count;
        while (high - low > 1) {
            u32 middle = (low + high) / 2;
            if (launch->regions[2 * middle] <= address) low = middle;
            else high = middle;
        }
        region = launch->state->last_region = launch->regions + 2 * low;
    }
    check(t, address, size, region[0], region[1]);
    return (void *)address;
}

static u64 shared_size(Launch *launch) {
    return FIRST_SHARED + launch->static_shared + launch->dynamic_shared;
}

void *ptx_shared(Thread *t, u64 address, u64 size) {
    check(t, (u32)address, size, FIRST_SHARED, shared_size(t->launch) + 15 & ~15ul);
    return t->block->shared + (u32)address;
}

void *ptx_local(Thread *t, u64 address, u64 size) {
    check(t, (u32)address, size, 0, t->frame + t->function->frame_size);
    return t->local + (u32)address;
}

void *ptx_generic(Thread *t, u64 address, u64 size) {
    if (WINDOW_OF(address) == WINDOW_shared) return ptx_shared(t, address, size);
    if (WINDOW_OF(address) == WINDOW_local) return ptx_local(t, address, size);
    return ptx_global(t, address, size);
}

static void *grown(void *memory, u32 *room, u64 needed) {
    if (needed <= *room) return memory;
    memory = realloc(memory, 2 * needed);
    memset((char *)memory + *room, GARBAGE, 2 * needed - *room);
    *room = 2 * needed;
    return memory;
}

static void enter(Thread *t, const Function *function) {
    t->function = function;
    t->resume = 0;
    u64 registers = (t->base + function->registers) * sizeof(Register);
    t->registers = grown(t->registers, &t->register_room, registers);
    t->local = grown(t->local, &t->local_room, t->frame + function->frame_size + 1);
}

void ptx_call(Thread *t, const Function *function, u32 resume) {
    if (t->frame > MOST_STACK || t->depth > MOST_STACK / 16) ptx_fail(t, ILLEGAL_ADDRESS);
    t->calls = grown(t->calls, &t->call_room, (t->depth + 1) * sizeof *t->calls);
    t->calls[t->depth++] = (struct Call){t->function, t->base, t->frame, resume};
    t->base += t->function->registers;
    t->frame += t->function->frame_size;
    t->state = SWITCHED;
    enter(t, function);
}

void ptx_return(Thread *t) {
    t->state = t->depth ? SWITCHED : EXITED;
    if (!t->depth) return;
    struct Call call = t->calls[--t->depth];
    t->function = call.function, t->base = call.base, t->frame = call.frame;
    t->resume = call.resume;
}

void ptx_arrive(Thread *t, u32 barrier) { t->block->arrived[barrier % BARRIERS]++; }

u64 ptx_clock(Thread *t) {
    if (t->launch->racing_clock) return t->launch->state->clock += 100000000;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000ul + now.tv_nsec;
}

static const char *text_at(Thread *t, u64 address) {
    return address ? ptx_generic(t, address, 1) : "(null)";
}

static Register next_argument(Thread *t, u64 *cursor, u64 size) {
    Register value = {0};
    *cursor = *cursor + size - 1 & -size;
    memcpy(&value, ptx_generic(t, *cursor, size), size);
    *cursor += size;
    return value;
}

u64 ptx_vprintf(Thread *t, u64 format, u64 arguments) {
    FILE *out = t->launch->state->printed;
    u64 count = 0;
    for (const char *at = text_at(t, format); *at; at++) {
        if (*at != '%' || *++at == '%') {
            fputc(*at, out);
            continue;
        }
        char form[64] = "%", *end = form + 1;
        for (; *at && strchr("#0- +.123456789*hlz", *at) && end < form + 40; at++) {
            if (*at == '*') end += sprintf(end, "%d", next_argument(t, &arguments, 4).s32);
            else *end++ = *at;
        }
        if (!(*end = *at)) break;
        count++;
        if (strchr("aAeEfFgG", *at)) fprintf(out, form, next_argument(t, &arguments, 8).f64);
        else if (*at == 's') fprintf(out, form, text_at(t, next_argument(t, &arguments, 8).u64));
        else if (!strchr("cdiouxXp", *at)) fputs(form, out);
        else if (strpbrk(form, "lzp")) fprintf(out, form, next_argument(t, &arguments, 8).u64);
        else fprintf(out, form, next_argument(t, &arguments, 4).u32);
    }
    return count;
}

/* The other threads go on, as those that are in flight on a GPU do. */
void ptx_assertfail(Thread *t, u64 condition, u64 file, u64 line, u64 function) {
    struct State *state = t->launch->state;
    fprintf(state->asserts,
            "%s:%u: %s: block: [%u,%u,%u], thread: [%u,%u,%u] Assertion `%s` failed.\n",
            text_at(t, file), (u32)line, text_at(t, function), t->ctaid[0], t->ctaid[1],
            t->ctaid[2], t->tid[0], t->tid[1], t->tid[2], text_at(t, condition));
    t->launch->fault = ASSERT;
    t->state = EXITED;
    if (++state->failed_asserts == MOST_ASSERTS) ptx_fail(t, ASSERT);
}

static void place(u32 *index, u64 number, const u32 *sizes) {
    for (int axis = 0; axis < 3; number /= sizes[axis++]) index[axis] = number % sizes[axis];
}

static u64 count_of(const u32 *sizes) { return (u64)sizes[0] * sizes[1] * sizes[2]; }

static u64 first_frame(Launch *launch) { return launch->parameter_size + 127 & ~127ul; }

static void allocate(Launch *launch, struct Block *block) {
    u32 count = launch->state->threads;
    block->threads = calloc(count, sizeof(Thread));
    block->shared = memset(malloc(shared_size(launch) + 16), GARBAGE, shared_size(launch) + 16);
    for (u32 number = 0; number < count; number++) {
        Thread *t = block->threads + number;
        *t = (Thread){launch, block, .laneid = number % 32, .warpid = number / 32};
        place(t->tid, number, launch->ntid);
        t->lanes = t->laneid ? t[-1].lanes : calloc(32, sizeof *t->lanes);
        t->local = grown(0, &t->local_room, first_frame(launch) + 1);
        memcpy(t->local, launch->parameters, launch->parameter_size);
    }
}

static void begin(Launch *launch, struct Block *block) {
    u32 ctaid[3];
    place(ctaid, launch->state->next_block++, launch->nctaid);
    block->alive = launch->state->threads;
    memset(block->arrived, 0, sizeof block->arrived);
    for (Thread *t = block->threads; t < block->threads + block->alive; t++) {
        memcpy(t->ctaid, ctaid, sizeof ctaid);
        t->state = READY, t->base = t->depth = 0, t->frame = first_frame(launch);
        enter(t, launch->kernel);
    }
}

/* Lanes meet when all that their mask names have come, or have exited. */
static int release_warp(Thread *warp, u32 size) {
    int released = 0;
    for (Thread *t = warp; t < warp + size; t++) {
        if (t->state != AT_WARP && t->state != AT_ACTIVEMASK) continue;
        u32 here = 0, alive = 0;
        for (u32 lane = 0; lane < size; lane++) {
            Thread *other = warp + lane;
            int same = t->state == AT_WARP
                           ? other->mask == t->mask
                           : other->function == t->function && other->resume == t->resume;
            here |= (u32)(other->state == t->state && same) << lane;
            alive |= (u32)(other->state != EXITED) << lane;
        }
        if (t->state == AT_WARP && t->mask & alive & ~here) continue;
        for (u32 lane = 0; lane < size; lane++) {
            if (!(here >> lane & 1)) continue;
            memcpy(t->lanes[lane], warp[lane].posted, sizeof t->posted);
            warp[lane].state = READY, warp[lane].mask = here;
        }
        released = 1;
    }
    return released;
}

/* PTX leaves an instruction of the whole warp undefined once a lane has exited. */
void ptx_need_whole_warp(Thread *t) {
    if (t->mask != 0xFFFFFFFF) ptx_fail(t, ILLEGAL_INSTRUCTION);
}

/* A counted barrier counts a whole warp once its live lanes have come. An exit never releases it. */
static u32 in_whole_warps(Thread *threads, u32 count, u32 barrier) {
    u32 total = 0;
    for (u32 first = 0; first < count; first += 32) {
        u32 here = 0, elsewhere = 0;
        for (Thread *t = threads + first; t < threads + count && t < threads + first + 32; t++) {
            if (t->state == AT_BARRIER && t->barrier == barrier) here++;
            else if (t->state != EXITED) elsewhere++;
        }
        if (here && !elsewhere) total += 32;
    }
    return total;
}

/* A thread leaves a barrier with the number of true votes, and of voters in `expected`. */
static int release_barriers(struct Block *block, u32 count) {
    u32 waiting[BARRIERS] = {0}, votes[BARRIERS] = {0}, opened = 0;
    Thread *end = block->threads + count;
    for (Thread *t = block->threads; t < end; t++)
        if (t->state == AT_BARRIER) waiting[t->barrier]++, votes[t->barrier] += t->vote;
    u32 counted[BARRIERS];
    for (int barrier = 0; barrier < BARRIERS; barrier++)
        counted[barrier] = waiting[barrier] ? in_whole_warps(block->threads, count, barrier) : 0;
    for (Thread *t = block->threads; t < end; t++) {
        if (t->state != AT_BARRIER) continue;
        u32 come = (t->expected ? counted : waiting)[t->barrier] + block->arrived[t->barrier];
        if (come < (t->expected ? t->expected : block->alive)) continue;
        t->state = READY, t->vote = votes[t->barrier], t->expected = waiting[t->barrier];
        opened |= 1 << t->barrier;
    }
    for (int barrier = 0; barrier < BARRIERS; barrier++)
        if (opened >> barrier & 1) block->arrived[barrier] = 0;
    return opened != 0;
}

static u32 random_below(Launch *launch, u32 limit) {
    u64 *state = &launch->state->random;
    *state = *state * 6364136223846793005ul + 1442695040888963407ul;
    return (*state >> 32) * limit >> 32;
}

/* With a seed, a thread often misses its turn, and some do so far more often than others. */
static int misses_its_turn(Thread *t, u32 number) {
    Launch *launch = t->launch;
    if (!launch->seed) return 0;
    u32 sloth = (number + 977 * t->ctaid[0] + launch->seed) * 2654435761u * (launch->seed | 1) >> 29;
    return random_below(launch, 9) <= sloth;
}

/* Gives each ready thread one turn. Returns the work done, which is 0 only in a deadlock. */
static u64 pass(struct Block *block, u32 count) {
    Launch *launch = block->threads->launch;
    u64 work = 0;
    u32 states = 0, start = launch->seed ? random_below(launch, count) : 0;
    for (u32 turn = start; turn < start + count; turn++) {
        u32 number = turn < count ? turn : turn - count;
        Thread *t = block->threads + number;
        if (t->state == READY && misses_its_turn(t, number)) {
            work++;
        } else if (t->state == READY) {
            t->turns = TURNS;
            do {
                t->state = READY;
                t->function->code(t, t->registers + t->base);
            } while (t->state == SWITCHED);
            work += 1 + TURNS - t->turns;
            block->alive -= t->state == EXITED;
        }
        states |= 1 << t->state;
    }
    if (states & (1 << AT_WARP | 1 << AT_ACTIVEMASK))
        for (u32 first = 0; first < count; first += 32)
            work += release_warp(block->threads + first, count - first < 32 ? count - first : 32);
    if (states & 1 << AT_BARRIER) work += release_barriers(block, count);
    return work ? work + count / 32 : 0;
}

static void set_up(Launch *launch) {
    struct State *state = launch->state = calloc(1, sizeof *state);
    state->threads = count_of(launch->ntid);
    state->resident = launch->seed ? RESIDENT_WITH_A_SEED : 1;
    if (launch->cooperative) state->resident = count_of(launch->nctaid);
    state->random = launch->seed;
    state->blocks = calloc(state->resident, sizeof *state->blocks);
    for (u32 number = 0; number < state->resident; number++)
        allocate(launch, state->blocks + number);
    state->last_region = launch->regions;
    state->printed = open_memstream(&launch->printed, &state->printed_size);
    state->asserts = open_memstream(&launch->asserts, &state->asserts_size);
}

static int finish(Launch *launch) {
    fclose(launch->state->printed);
    fclose(launch->state->asserts);
    return 1;
}

/* Does about that many turns of work, or all that is left for 0. Returns whether the run is over. */
int ptx_run(Launch *launch, u64 budget) {
    if (!launch->state) set_up(launch);
    struct State *state = launch->state;
    if (setjmp(state->failure)) return finish(launch);
    for (u64 spent = 0; !launch->stop;) {
        u64 work = 0, alive = 0;
        for (struct Block *block = state->blocks; block < state->blocks + state->resident; block++) {
            if (!block->alive && state->next_block < count_of(launch->nctaid)) begin(launch, block);
            alive += block->alive;
            if (block->alive) work += pass(block, state->threads);
        }
        /* What is left after an assert may be waiting for the thread that failed. */
        if (!alive || (launch->fault && (!work || spent > 1 << 22))) break;
        spent += work;
        if (budget && !launch->fault && (!work || spent > budget)) return 0;
        if (!work) usleep(1000);
    }
    return finish(launch);
}

void ptx_free(Launch *launch) {
    struct State *state = launch->state;
    for (struct Block *block = state->blocks; block < state->blocks + state->resident; block++) {
        for (Thread *t = block->threads; t < block->threads + state->threads; t++) {
            free(t->registers), free(t->local), free(t->calls);
            if (!t->laneid) free(t->lanes);
        }
        free(block->threads), free(block->shared);
    }
    free(state->blocks), free(state), free(launch->printed), free(launch->asserts);
}
