/* What a translated kernel may use. It includes nothing, which keeps each compile short. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

/* An integer is written to all 64 bits, so a load may be narrower than its register. */
typedef union {
    u64 u64; u32 u32; u16 u16; u8 u8; s64 s64; s32 s32; s16 s16; s8 s8; f32 f32; f64 f64;
} Register;

/* Shared and local memory have windows in the generic space, where no real memory can lie. */
#define WINDOW_shared 0x0100000000000000ul
#define WINDOW_local 0x0200000000000000ul
#define WINDOW_OF(address) ((address) & ~0xFFFFFFFFul)
#define FIRST_SHARED 1024 /* as on a real GPU, where the system has the bytes before it */

enum { NEAREST, TO_ZERO, DOWN, UP };
enum { READY, SWITCHED, AT_BARRIER, AT_WARP, AT_ACTIVEMASK, EXITED };

typedef struct Thread Thread;
typedef struct {
    void (*code)(Thread *, Register *);
    u32 registers, frame_size;
} Function;

/* running.py has the same fields. */
typedef struct {
    const Function *kernel;
    const u64 *regions; /* the start and the end of each, in order */
    const char *parameters;
    u64 variables, workspace;
    u32 region_count, parameter_size, static_shared, dynamic_shared;
    u32 nctaid[3], ntid[3];
    u32 cooperative, racing_clock, seed; /* with a seed, threads run in a random order */
    volatile u32 stop;
    u32 fault;
    char *printed, *asserts;
    struct State *state;
} Launch;

/* A function is a state machine: to give way, it notes where to resume, and returns. */
struct Thread {
    Launch *launch;
    struct Block *block;
    u32 tid[3], ctaid[3], laneid, warpid;
    u32 state, resume, turns, carry;
    const Function *function;
    Register *registers;
    char *local; /* the kernel's parameters, and then each call's frame */
    u64 frame;
    struct Call *calls;
    u32 base, depth, register_room, local_room, call_room;
    u32 barrier, expected, vote, mask;
    u64 posted[6];       /* this lane's part of a warp-wide instruction */
    u64 (*lanes)[6];     /* all the lanes' parts, once they have met; `mask` says whose */
};

#define YIELD(n) { t->resume = n; return; resume_##n:; }

void *ptx_global(Thread *, u64 address, u64 size);
void *ptx_shared(Thread *, u64 address, u64 size);
void *ptx_local(Thread *, u64 address, u64 size);
void *ptx_generic(Thread *, u64 address, u64 size);
void ptx_fail(Thread *, u32 code);
void ptx_call(Thread *, const Function *, u32 resume);
void ptx_return(Thread *);
void ptx_need_whole_warp(Thread *);
void ptx_arrive(Thread *, u32 barrier);
u64 ptx_clock(Thread *);
u64 ptx_vprintf(Thread *, u64 format, u64 arguments);
void ptx_assertfail(Thread *, u64 condition, u64 file, u64 line, u64 function);

void ptx_rounding(int mode);
f64 ptx_widen(u16 bits, int fraction_bits);
u16 ptx_narrow(f64 value, int fraction_bits, int mode);
f64 ptx_flush(f64 value, f64 least);
f64 ptx_saturate(f64 value);
f64 ptx_extreme(f64 a, f64 b, int larger, int keep_nan);
u64 ptx_to_integer(f64 value, int bits, int is_signed, u64 for_nan);
u64 ptx_bfe(u64 a, u32 position, u32 length, int bits, int is_signed);
u64 ptx_bfi(u64 a, u64 b, u32 position, u32 length, int bits);
u64 ptx_brev(u64 a, int bits);
u32 ptx_prmt(u32 a, u32 b, u32 selectors);

enum { SHUFFLE_up, SHUFFLE_down, SHUFFLE_bfly, SHUFFLE_idx };
int ptx_source_lane(Thread *, int mode, u32 b, u32 c);
u32 ptx_lanes_with(Thread *, u64 value);
u32 ptx_matrix_pair(Thread *, int matrix, int transposed);
void ptx_matrix_row(Thread *, u16 *row, int transposed);
f32 ptx_dot(Thread *, int element, int depth, int fraction_bits);
