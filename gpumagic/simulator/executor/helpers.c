/* The instructions that are too long to write out at each use. */
#include <fenv.h>
#include <math.h>

void ptx_rounding(int mode) {
    fesetround((int[]){FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[mode]);
}

/* A 16-bit float has 10 bits of fraction if it is a half, and 7 if it is a bfloat. */
f64 ptx_widen(u16 bits, int fraction_bits) {
    int top = 0x7FFF >> fraction_bits, exponent = (bits & 0x7FFF) >> fraction_bits;
    int fraction = bits & (1 << fraction_bits) - 1;
    f64 size = exponent == top ? (fraction ? NAN : INFINITY)
                               : ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                       (exponent ? exponent : 1) - top / 2 - fraction_bits);
    return bits >> 15 ? -size : size;
}

u16 ptx_narrow(f64 value, int fraction_bits, int mode) {
    int top = 0x7FFF >> fraction_bits, sign = signbit(value) ? 0x8000 : 0;
    int infinity = top << fraction_bits, least = 1 - top / 2;
    if (isnan(value)) return 0x7FFF;
    if (isinf(value)) return sign | infinity;
    int exponent = value && ilogb(value) > least ? ilogb(value) : least;
    int outward = mode == (sign ? DOWN : UP);
    f64 steps = ldexp(fabs(value), fraction_bits - exponent);
    steps = mode == NEAREST ? rint(steps) : outward ? ceil(steps) : floor(steps);
    s64 bits = ((s64)(exponent - least) << fraction_bits) + (s64)steps;
    return sign | (bits < infinity ? bits : infinity - !(mode == NEAREST || outward));
}

f64 ptx_flush(f64 value, f64 least) { return fabs(value) < least ? copysign(0, value) : value; }

f64 ptx_saturate(f64 value) { return value > 1 ? 1 : value > 0 ? value : 0; }

f64 ptx_extreme(f64 a, f64 b, int larger, int keep_nan) {
    if (isnan(a) || isnan(b)) return keep_nan ? NAN : isnan(a) ? b : a;
    return (a == b ? !signbit(a) : a > b) == larger ? a : b;
}

u64 ptx_to_integer(f64 value, int bits, int is_signed, u64 for_nan) {
    u64 most = ~0ul >> (64 - bits + is_signed);
    if (isnan(value)) return for_nan;
    if (value >= (f64)most) return most;
    if (!is_signed) return value > 0 ? (u64)value : 0;
    return value <= -1 - (f64)most ? ~most : (u64)(s64)value;
}

u64 ptx_bfe(u64 a, u32 position, u32 length, int bits, int is_signed) {
    position &= 255, length &= 255;
    u32 last = position + length - 1 < bits ? position + length - 1 : bits - 1;
    u64 sign = is_signed && length && a >> last & 1, result = 0;
    for (u32 bit = 0; bit < 64; bit++)
        result |= (bit < length && position + bit < bits ? a >> position + bit & 1 : sign) << bit;
    return result;
}

u64 ptx_bfi(u64 a, u64 b, u32 position, u32 length, int bits) {
    position &= 255, length &= 255;
    if (position >= bits) return b;
    u64 field = (length < 64 ? (1ul << length) - 1 : ~0ul) << position;
    return b & ~field | a << position & field;
}

u64 ptx_brev(u64 a, int bits) {
    u64 result = 0;
    for (int bit = 0; bit < bits; bit++) result = result << 1 | a >> bit & 1;
    return result;
}

u32 ptx_prmt(u32 a, u32 b, u32 selectors) {
    u32 result = 0;
    for (int place = 0; place < 4; place++, selectors >>= 4) {
        u8 byte = ((u64)b << 32 | a) >> 8 * (selectors & 7);
        result |= (u32)(selectors & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
    }
    return result;
}

/* Returns the lane that a shuffle reads, or -1 if that is out of range. */
int ptx_source_lane(Thread *t, int mode, u32 b, u32 c) {
    int own = t->laneid, offset = b & 31, segment = c >> 8 & 31;
    int bound = own & segment | c & 31 & ~segment;
    int lane = mode == SHUFFLE_up     ? own - offset
               : mode == SHUFFLE_down ? own + offset
               : mode == SHUFFLE_bfly ? own ^ offset
                                      : own & segment | offset & ~segment;
    return (mode == SHUFFLE_up ? lane >= bound : lane <= bound) ? lane : -1;
}

u32 ptx_lanes_with(Thread *t, u64 value) {
    u32 found = 0;
    for (int lane = 0; lane < 32; lane++) found |= (u32)(t->lanes[lane][0] == value) << lane;
    return found & t->mask;
}

/* For ldmatrix: each of eight lanes has posted one row of the matrix. */
u32 ptx_matrix_pair(Thread *t, int matrix, int transposed) {
    u16 pair[2];
    for (int half = 0; half < 2; half++) {
        int row = t->laneid / 4, column = t->laneid % 4 * 2 + half;
        const u16 *posted = (u16 *)t->lanes[8 * matrix + (transposed ? column : row)];
        pair[half] = posted[transposed ? row : column];
    }
    return pair[0] | (u32)pair[1] << 16;
}

/* For stmatrix: each lane has posted its pair of each matrix. */
void ptx_matrix_row(Thread *t, u16 *out, int transposed) {
    for (int place = 0; place < 8; place++) {
        int row = transposed ? place : t->laneid % 8, column = transposed ? t->laneid % 8 : place;
        out[place] = t->lanes[4 * row + column / 2][t->laneid / 8] >> 16 * (column % 2);
    }
}

static f64 fragment(u64 word, int part, int fraction_bits) {
    if (fraction_bits) return ptx_widen(word >> 16 * part, fraction_bits);
    return (Register){word & 0xFFFFE000}.f32;
}

/* For mma: each lane has posted four words of A, then two of B. No fraction bits mean tf32. */
f32 ptx_dot(Thread *t, int element, int depth, int fraction_bits) {
    int packed = fraction_bits ? 2 : 1, column = t->laneid % 4 * 2 + element % 2;
    f64 sum = 0;
    for (int k = 0; k < depth; k++) {
        int word = k / packed / 4, lane = k / packed % 4;
        u64 a = t->lanes[(t->laneid & ~3) + lane][element / 2 + 2 * word];
        u64 b = t->lanes[4 * column + lane][4 + word];
        sum += fragment(a, k % packed, fraction_bits) * fragment(b, k % packed, fraction_bits);
    }
    return sum;
}
