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

// An E2M1 code's bits, as the lowest of a bf16's exponent and the highest of its mantissa, stand for 2^-126 of its
// value. That is too much to make up for in the scales alone, so the sums get the rest. The products are exact.
constexpr u32 TWO_TO_96 = 0x6F806F80, TWO_TO_120 = 0x7B807B80;
constexpr float SUMS_FACTOR = CODE == E2M1 ? 0x1p30f : 1;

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

// An e4m3's bits are placed likewise, and stand for 2^-120 of its value.
INLINE u32 in_bf16(ScalePair pair) {
    if (SCALE_TYPE == E4M3) return times(sign_extended(pair) << 4 & 0x87F087F0, TWO_TO_120);
    if (SCALE_TYPE == EXPONENT) return __byte_perm(pair, 0, 0x4140) << 7;
    if (SCALE_TYPE == BFLOAT16) return pair;
    float2 scales =
        SCALE_TYPE == FLOAT16 ? from_fp16(pair) : float2{__uint_as_float(pair), __uint_as_float(u64(pair) >> 32)};
    return to_bf16(scales.x, scales.y);
}

// One of the two, twice in bf16.
INLINE u32 scale_of(ScalePair pair, int which) {
    u32 scales = CODE == E2M1 ? times(in_bf16(pair), TWO_TO_96) : in_bf16(pair);
    return __byte_perm(scales, 0, which ? 0x3232 : 0x1010);
}

// The same for what to subtract from the result of `numbers`.
INLINE u32 offset_of(u16 zeros, int which) {
    if (CODE == INT4) return HAS_ZEROS ? __byte_perm(zeros, 0x43, which ? 0x4141 : 0x4040) : 0x43084308;
    float offset = (which ? zeros / 256 : zeros % 256) - 128;
    return to_bf16(offset, offset);
}

// Codes i and i + 4 of the row's `eight`-th eight. In the mantissa of 128 (0x4300), an INT4 code stands for 128 more
// than it is. An INT8 code's top bit doesn't fit there, so it chooses what is subtracted, which leaves 128 less.
INLINE u32 numbers(const uint4 (&codes)[PIECES], int eight, int i) {
    if (CODE == INT8) {
        const uint4 &piece = codes[eight / 2 % PIECES];
        u32 pair = __byte_perm(word(piece, eight % 2 * 2), word(piece, eight % 2 * 2 + 1), 0x0400 + 0x0101 * i);
        return minus(select_bits(0x007F007F, pair, 0x43004300), select_bits(0x00800080, ~pair, 0x43004300));
    }
    u32 bits = word(codes[0], eight);
    if (CODE == INT4) return select_bits(0x000F000F, bits >> 4 * i, 0x43004300);
    // Two signs at a time are moved as far from their magnitudes as a bf16 has them.
    u32 spread = i < 2 ? select_bits(0x22002200, bits << 6, bits) : select_bits(0x88008800, bits, bits >> 6);
    return spread << (i == 0 ? 6 : i == 1 ? 2 : i == 2 ? 4 : 0) & 0x81C081C0;
}

// The left sides of four MMAs: by half, and by their order along K.
INLINE void unpack(const Packed &packed, int eight, u32 (&left)[2][2][4]) {
    int group = eight * THREAD_GROUPS / 4;
    UNROLL
    for (int row = 0; row < 4; row++) {
        u32 scale = scale_of(packed.scales[group][row / 2], row % 2);
        UNROLL
        for (int i = 0; i < 4; i++) {
            u32 pair = numbers(packed.codes[row], eight, i);
            if (CODE == INT4 || HAS_ZEROS) pair = minus(pair, offset_of(packed.zeros[group][row / 2], row % 2));
            left[row / 2][i / 2][i % 2 * 2 + row % 2] = times(pair, scale);
        }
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
