// Absorbed MLA over an FP8 cache, with a rank of 512: q [HEADS, tokens, 512 + ROPE] to [HEADS, tokens, 512].
//
// Widening the keys in shared memory would save no traffic there, which limits mla_attention.cu nearly as much as L2
// does. So they stay FP8:
//
// - The scores are an FP8 wgmma. Each query is the sum of two FP8 vectors, which together have the bits of a bf16.
// - For the weighted sum each warp takes a quarter of the rank, widens it to fp16 in registers, and uses one-warp MMAs.
//
// A block takes OCTETS times 8 heads of one split of one token. Two share a multiprocessor, so that one multiplies
// while the other waits.

#include "instructions.cuh"
#include "mla.cuh"

constexpr int N = 8 * OCTETS, SLAB_BYTES = 64 * 128; // a slab is a quarter of a tile's latents, or its rope keys

INLINE int first_head() { return HEADS > N ? N * blockIdx.y : 0; }

struct Shared {
    u8 keys[2][5][SLAB_BYTES];
    u8 queries[4][2 * N * 128], rope_queries[N * 128]; // each 8 heads are followed by 16 times what their rounding lost
    u32 weights[OCTETS][64][4];                        // fp16, by key and head
    float by_warp[4][MAX_N], query_scales[N];
};

// Sixteen threads share a head. Its scale is a power of two, and so loses no bit.
INLINE void split_queries(const Arguments &a, Shared &s, int token) {
    int part = threadIdx.x % 16, line = threadIdx.x / 16;
    uint4 loaded[OCTETS][4];
    UNROLL
    for (int o = 0; o < OCTETS; o++) {
        const bf16 *q = a.q + (i64(min(first_head() + 8 * o + line, HEADS - 1)) * a.num_tokens + token) * (512 + ROPE);
        UNROLL
        for (int slab = 0; slab < 4; slab++)
            loaded[o][slab] = __ldcg(reinterpret_cast<const uint4 *>(q) + 16 * slab + part);
        if (ROPE && part < 8) copy_16(address(s.rope_queries) + swizzled(8 * o + line, part), q + 512 + 8 * part);
    }
    UNROLL
    for (int o = 0; o < OCTETS; o++) {
        float peak = 1e-30f;
        UNROLL
        for (int i = 0; i < 16; i++) peak = max_magnitude(peak, from_bf16(word(loaded[o][i / 4], i % 4)));
        UNROLL
        for (int lanes = 1; lanes < 16; lanes *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, lanes));
        float scale = __uint_as_float(__float_as_uint(peak) & 0x7F800000) / 128, factor = reciprocal(scale);
        s.query_scales[8 * o + line] = scale;
        UNROLL
        for (int i = 0; i < 8; i++) {
            float2 x = from_bf16(word(loaded[o][i / 2], i % 2 * 2)),
                   y = from_bf16(word(loaded[o][i / 2], i % 2 * 2 + 1));
            u32 rounded = to_fp8(x, y, factor);
            auto lost = [&](float2 exact, u32 kept) -> float2 {
                return {exact.x * factor - from_fp16(kept).x, exact.y * factor - from_fp16(kept).y};
            };
            u32 *to =
                reinterpret_cast<u32 *>(s.queries[i / 2] + swizzled(16 * o + line, part / 2)) + part % 2 * 2 + i % 2;
            to[0] = rounded, to[256] = to_fp8(lost(x, fp8_to_fp16(rounded).x), lost(y, fp8_to_fp16(rounded).y), 16);
        }
    }
}

INLINE void fetch(Gatherer<1> &gatherer, int start, u8 (&tile)[5][SLAB_BYTES]) {
    gatherer.locate(start);
    u32 to = address(tile) + swizzled(threadIdx.x / 8, threadIdx.x % 8);
    UNROLL
    for (int i = 0; i < 4; i++) {
        UNROLL
        for (int slab = 0; slab < 4; slab++)
            copy_16(to + SLAB_BYTES * slab + 2048 * i, gatherer.latents[i] + 128 * slab);
        if (ROPE) copy_16(to + SLAB_BYTES * 4 + 2048 * i, gatherer.rope_keys[i]);
    }
}

// A wgmma's FP8 sums are short, so each half of the rank has its own. The rope's are as wide, and half are not read.
struct Dots {
    float halves[2][N], rope[N];

    INLINE void start(Shared &s, int stage) {
        u32 keys = operand(s.keys[stage]);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < 16; i++) {
            int slab = i % 2 * 2 + i / 8, k = i / 2 % 4;
            wgmma_fp8(halves[i % 2], keys + 512 * slab + 2 * k, operand(s.queries[slab]) + 2 * k, i / 2);
        }
        UNROLL
        for (int k = 0; ROPE && k < 4; k++)
            wgmma_bf16<false>(rope, keys + 2048 + 2 * k, operand(s.rope_queries) + 2 * k, k);
        wgmma_commit();
    }

    INLINE void finish(float (&scores)[N / 2], const Shared &s) {
        wgmma_wait<0>();
        pin(halves[0]), pin(halves[1]);
        if (ROPE) pin(rope);
        UNROLL
        for (int i = 0; i < N / 2; i++) {
            int j = i / 4 * 8 + i % 4;
            float dot = (halves[0][j] + halves[1][j]) + (halves[0][j + 4] + halves[1][j + 4]) / 16;
            scores[i] = dot * s.query_scales[column_of(column_index(i))] + (ROPE ? rope[i] : 0);
        }
    }
};

// Sum i of piece p is of head 2 * (lane % 4) + i % 2 of its octet, and of column 16 * p + 2 * (lane / 4) + i / 2.
using Totals = float[OCTETS][8][4];

INLINE void accumulate(Totals &totals, const u8 *slab, Shared &s) {
    int lane = threadIdx.x % 32;
    UNROLL
    for (int key = 0; key < 64; key += 32) {
        u32 weights[OCTETS][4];
        UNROLL
        for (int o = 0; o < OCTETS; o++) load_blocks_transposed(weights[o], address(s.weights[o][key + lane]));
        UNROLL
        for (int step = 0; step < 8; step++) {
            int k = step / 4, p = step % 4 * 2;
            u32 bytes[4]; // each has two columns of one key, and then of the next
            load_blocks_transposed(bytes, address(slab) + 128 * (key + 16 * k) + swizzled(lane % 16, p + lane / 16));
            UNROLL
            for (int j = 0; j < 2; j++) {
                uint2 early = fp8_to_fp16(__byte_perm(bytes[2 * j], 0, 0x3120));
                uint2 late = fp8_to_fp16(__byte_perm(bytes[2 * j + 1], 0, 0x3120));
                UNROLL
                for (int o = 0; o < OCTETS; o++)
                    mma_fp16(totals[o][p + j], {early.x, early.y, late.x, late.y}, weights[o][2 * k],
                             weights[o][2 * k + 1]);
            }
        }
    }
}

INLINE void finish(const Totals &totals, const float (&peaks)[N / 4], float (&sums)[N / 4], const Arguments &a,
                   Shared &s, const Split &split) {
    join_by_column<N>(sums, s.by_warp, [](float x, float y) { return x + y; });
    UNROLL
    for (int h = 0; h < N / 4; h++) {
        int head = first_head() + column_of(h), column = threadIdx.x / 32 * 128 + threadIdx.x % 32 / 4 * 2;
        if (head >= HEADS) continue;
        if (a.num_splits > 1 && column == 0) a.log_sums[split.part(a, head)] = peaks[h] + __log2f(sums[h]);
        float factor = reciprocal(sums[h]), *part = a.parts + split.part(a, head) * 512 + column;
        bf16 *out = a.out + (i64(head) * a.num_tokens + split.token) * 512 + column;
        UNROLL
        for (int p = 0; p < 8; p++) {
            float2 pair = {totals[h / 2][p][h % 2] * factor, totals[h / 2][p][2 + h % 2] * factor};
            if (a.num_splits > 1) *reinterpret_cast<float2 *>(part + 16 * p) = pair;
            else *reinterpret_cast<u32 *>(out + 16 * p) = to_bf16(pair.x, pair.y);
        }
    }
}

INLINE void attend(const Arguments &a, Shared &s, const Split &split, Gatherer<1> &gatherer) {
    int line = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    Totals totals = {};
    float sums[N / 4] = {}, peaks[N / 4];
    UNROLL
    for (int h = 0; h < N / 4; h++) peaks[h] = -INFINITE;
    _Pragma("unroll 1")
    for (int start = split.first, stage = 0; start < split.stop; start += 64, stage ^= 1) {
        finish_copies(), publish_shared();
        sync_warpgroup();
        Dots dots;
        dots.start(s, stage);
        if (start + 64 < split.stop) fetch(gatherer, start + 64, s.keys[stage ^ 1]);
        float scores[N / 2], weights[N / 2];
        dots.finish(scores, s);
        bool passes = false;
        UNROLL
        for (int i = 0; i < N / 2; i++) {
            scores[i] = start + line + i / 2 % 2 * 8 < split.stop ? scores[i] * a.scale : -INFINITE;
            passes |= scores[i] > peaks[column_index(i)] + HEADROOM;
        }
        auto weigh = [&] {
            UNROLL
            for (int i = 0; i < N / 2; i++) weights[i] = power_of_2(scores[i] - peaks[column_index(i)]);
            UNROLL
            for (int i = 0; i < N / 2; i += 2)
                s.weights[i / 4][line + i / 2 % 2 * 8][threadIdx.x % 4] = to_fp16(weights[i], weights[i + 1]);
        };
        weigh();
        if (sync_warpgroup_any(passes)) {
            raise_peaks<N>(scores, peaks, s.by_warp, [&](int h, float rescale) {
                sums[h] *= rescale;
                UNROLL
                for (int i = 0; i < 16; i++) totals[h / 2][i / 2][i % 2 * 2 + h % 2] *= rescale;
            });
            weigh();
            sync_warpgroup();
        }
        UNROLL
        for (int i = 0; i < N / 2; i++) sums[column_index(i)] += weights[i];
        accumulate(totals, s.keys[stage][threadIdx.x / 32], s);
    }
    finish(totals, peaks, sums, a, s, split);
}

extern "C" __global__ __launch_bounds__(128, 2) void mla_fp8(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared, KIBIBYTES>();
    if (!a.has_keys_early) pdl_wait();
    Split split(a, blockIdx.x);
    split.take_share(a, a.positions[split.token]);
    if (split.first >= split.stop) {
        pdl_wait();
        if (threadIdx.x < HEADS) a.log_sums[split.part(a, threadIdx.x)] = -INFINITE;
        return;
    }
    Gatherer<1> gatherer(a, split);
    fetch(gatherer, split.first, s.keys[0]);
    pdl_wait();
    split_queries(a, s, split.token);
    attend(a, s, split, gatherer);
}
