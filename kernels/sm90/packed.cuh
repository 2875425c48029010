// What the GEMMs of packed weights share: out [rows, N] = x [rows, K] times weight [N, K] transposed, in bf16.
//
// The weights are the MMA's left side, so they are unpacked in registers and never stored. A thread has four weight
// rows, as two halves of two: neighbours, or when GATED two of gate and two of up. A step is 128 of K. Of those, each
// of four lanes takes 32 as they lie in memory, and pairs codes that are 4 apart, since that needs the fewest
// instructions. That is not the MMA's order along K, so the kernels bring x into the same one: see `interleaved`.

#include "instructions.cuh"

enum Code { E2M1, INT4, INT8 };
enum ScaleType { E4M3, EXPONENT, BFLOAT16, FLOAT16, FLOAT32 };

#if SCALE_BYTES == 1
using ScalePair = u16;
#elif SCALE_BYTES == 2
using ScalePair = u32;
#else
using ScalePair = u64;
#endif

constexpr int STEPS = (K + 127) / 128, PIECES = CODE == INT8 ? 2 : 1, STEP_BYTES = 64 * PIECES;
constexpr int THREAD_GROUPS = GROUP == 16 ? 2 : 1, OUT_N = GATED ? N / 2 : N;

// A code is made a bf16 by moving its bits alone, which gives a tiny and often subnormal number: 2^-126 of an E2M1's
// value, or 2^-133 of an integer. Most of that is made up for in the scale, or else while the zero point is subtracted,
// and the sums get the rest.
constexpr bool LIFTS_SCALES = CODE == E2M1 || (CODE == INT4 && !HAS_ZEROS);
constexpr float SUMS_FACTOR = CODE == E2M1 ? 0x1p30f : LIFTS_SCALES ? 0x1p37f : 0x1p6f;

// Twice, in bf16.
INLINE constexpr u32 two_to(int exponent) { return (127 + exponent << 7) * 0x10001; }
constexpr u32 NEGATIVE = 0x80008000;

// A thread's part of one step, as it is stored.
struct Packed {
    uint4 codes[4][PIECES];
    ScalePair scales[THREAD_GROUPS][2];
    u16 zeros[THREAD_GROUPS][2];
};

// Where the MMA expects column k of x.
INLINE u32 interleaved(u32 k) { return k / 128 * 128 + k / 8 % 4 * 32 + k % 4 * 8 + k / 32 % 4 * 2 + k / 4 % 2; }

// Row i of the thread whose first is `first`.
INLINE int weight_row(int first, int i) { return first + (GATED ? i / 2 * OUT_N + i % 2 : i); }

// An e4m3's bits are moved too, and give 2^-120 of its value.
INLINE u32 in_bf16(ScalePair pair) {
    if (SCALE_TYPE == E4M3) return times(sign_extended(pair) << 4 & 0x87F087F0, two_to(120));
    if (SCALE_TYPE == EXPONENT) return __byte_perm(pair, 0, 0x4140) << 7;
    if (SCALE_TYPE == BFLOAT16) return pair;
    float2 scales =
        SCALE_TYPE == FLOAT16 ? from_fp16(pair) : float2{__uint_as_float(pair), __uint_as_float(u64(pair) >> 32)};
    return to_bf16(scales.x, scales.y);
}

// Weights i and i + 4 of a row's `eight`-th eight, over SUMS_FACTOR. The row is `which` of two. A wider scale is first
// rounded to bf16.
INLINE u32 weights(const uint4 (&codes)[PIECES], int eight, int i, ScalePair scale_pair, u16 zero_pair, int which) {
    u32 scales = LIFTS_SCALES ? times(in_bf16(scale_pair), two_to(96)) : in_bf16(scale_pair);
    u32 scale = twice(scales, which), bits = word(codes[0], eight);
    u32 minus_zero = twice(times(__byte_perm(zero_pair, 0, 0x4140), NEGATIVE | two_to(127)), which); // over 2^6
    if (CODE == E2M1) { // reference/packed.py has put the bits where these find them
        u32 moved = i < 3 ? __funnelshift_r(bits, bits, 3 * i) : (bits & 0x001B001B) * 0x4108;
        return times(moved & 0x81C081C0, scale);
    }
    if (CODE == INT4) { // a code may stay in a byte's upper half, where it stands for 16 times as much
        int place = i % 2 * 4;
        u32 pair = bits >> i / 2 * 8 & 0x000F000F << place;
        if (HAS_ZEROS) return times(multiply_add(pair, two_to(127 - place), minus_zero), scale);
        u32 minus_eight = times(in_bf16(scale_pair), NEGATIVE | two_to(3 - 37));
        return multiply_add(pair, place ? twice(times(scales, two_to(-4)), which) : scale, twice(minus_eight, which));
    }
    const uint4 &piece = codes[eight / 2 % PIECES];
    u32 pair =
        __byte_perm(word(piece, eight % 2 * 2), word(piece, eight % 2 * 2 + 1), 0x0400 + 0x0101 * i) & 0x00FF00FF;
    u32 number = multiply_add(pair, two_to(127), HAS_ZEROS ? minus_zero : NEGATIVE | two_to(7 - 6));
    return times(number, scale);
}

// The left sides of four MMAs: by half, and by their order along K.
INLINE void unpack(const Packed &packed, int eight, u32 (&left)[2][2][4]) {
    int group = eight * THREAD_GROUPS / 4;
    UNROLL
    for (int row = 0; row < 4; row++) {
        UNROLL
        for (int i = 0; i < 4; i++)
            left[row / 2][i / 2][i % 2 * 2 + row % 2] = weights(
                packed.codes[row], eight, i, packed.scales[group][row / 2], packed.zeros[group][row / 2], row % 2);
    }
}

// Turns a thread's four sums for one row of x into output.
struct Epilogue {
    float scales[4], biases[4];

    INLINE Epilogue(const float *outer_scale, const bf16 *bias, int expert, int first) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            int row = weight_row(first, i);
            scales[i] = outer_scale ? outer_scale[u32(expert * N + row) / OUTER_ROWS] : 1;
            biases[i] = !TOP_K && bias ? from_bf16(bias[row]).x : 0;
        }
    }

    template <bool INTERLEAVES> INLINE void store(float4 sums, float limit, bf16 *row, int first) const {
        float y[4];
        UNROLL
        for (int i = 0; i < 4; i++) y[i] = word(sums, i) * (scales[i] * SUMS_FACTOR) + biases[i];
        if (!GATED) {
            *reinterpret_cast<uint2 *>(row + first) = {to_bf16(y[0], y[1]), to_bf16(y[2], y[3])};
            return;
        }
        u32 pair = to_bf16(swiglu(y[0], y[2], limit), swiglu(y[1], y[3], limit));
        if (INTERLEAVES) row[interleaved(first)] = pair, row[interleaved(first) + 8] = pair >> 16;
        else *reinterpret_cast<u32 *>(row + first) = pair;
    }
};
