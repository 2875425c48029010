// Absorbed MLA over listed keys, with a rank of 512, for up to 64 heads that come from several ranks:
// q [ranks, tokens, RANK_HEADS, 512 + ROPE] to partial attentions [splits, ranks, tokens, RANK_HEADS, 512 + TAIL].
//
// A token has enough heads to fill the MMA's 64-wide side, so they lie there, and each gathered key is used by all.
// Their 64 x 512 sums are too many for one warpgroup's registers. So a persistent block has three:
//
// - The first scores a tile of 64 keys, takes the softmax, and sums the first half of the rank.
// - The second gets the weights from it, each thread from its counterpart, and sums the other half.
// - The third gathers the next tile meanwhile. It widens an FP8 cache to bf16, so the others don't know of it.
//
// As in mla_attention.cu, the running maximum moves only when a score passes it by HEADROOM.

#include "instructions.cuh"

constexpr int PIECES = 8 + ROPE / 64, PIECE_BYTES = 64 * 128; // a piece is 64 columns of 64 keys or heads
constexpr int LATENT_BYTES = IS_FP8 ? 1 : 2;
constexpr float HEADROOM = 8;

struct Arguments {
    const bf16 *q;
    const u8 *latents;
    const bf16 *rope_keys;
    const int *counts, *lists, *slots, *page_tables;
    bf16 *out;
    int num_tokens, num_splits, table_width, latent_stride, rope_stride;
    float scale;
};

struct Shared {
    u8 keys[2][PIECES][PIECE_BYTES], queries[PIECES][PIECE_BYTES];
    uint4 weights[4][128];
    float4 factors[128]; // for a thread's two heads: by which to rescale the sums, and with the last tile to normalise
    Ring<2> halves[2];
    Ring<1> queries_ring, weights_ring;
};

// One split of a token's keys.
struct Item {
    int token, split, first, stop;

    INLINE Item(const Arguments &a, int index) : token(index / a.num_splits), split(index % a.num_splits) {
        int num_keys = __shfl_sync(ALL_LANES, a.counts[token], 0);
        int share = (num_keys + 64 * a.num_splits - 1) / (64 * a.num_splits) * 64;
        first = split * share, stop = min(first + share, num_keys);
    }

    // Where a head lies in `q`, and in one split of `out`.
    INLINE i64 place(const Arguments &a, int head) const {
        return (i64(head / RANK_HEADS) * a.num_tokens + token) * RANK_HEADS + head % RANK_HEADS;
    }
};

INLINE void gather_queries(const Arguments &a, Shared &s, const Item &item, u32 items) {
    int line = threadIdx.x % 128 / 8, piece = threadIdx.x % 8;
    Barrier &filled = s.queries_ring.wait_for_room(items);
    for (int head = line; head < 64; head += 16) {
        const bf16 *from = a.q + item.place(a, min(head, HEADS - 1)) * (512 + ROPE) + 8 * piece;
        UNROLL
        for (int p = 0; p < PIECES; p++) copy_16(address(s.queries[p]) + swizzled(head, piece), from + 64 * p);
    }
    filled.arrive_after_copies();
}

// A thread takes eight columns of every piece, of four keys.
INLINE void gather_tile(const Arguments &a, Shared &s, const u32 (&slots)[4], u32 turn) {
    int line = threadIdx.x % 128 / 8, piece = threadIdx.x % 8;
    const u8 *latents[4];
    uint2 narrow[4][8];
    UNROLL
    for (int i = 0; i < 4; i++) {
        latents[i] =
            a.latents +
            (i64(slots[i] / PAGE_SIZE) * a.latent_stride + slots[i] % PAGE_SIZE * 512 + 8 * piece) * LATENT_BYTES;
        UNROLL
        for (int p = 0; IS_FP8 && p < 8; p++)
            narrow[i][p] = load_once(reinterpret_cast<const uint2 *>(latents[i] + 64 * p));
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
        Barrier &filled = s.halves[half].wait_for_room(turn);
        UNROLL
        for (int i = 0; i < 4; i++) {
            u8 *to = s.keys[turn % 2][0] + swizzled(line, piece) + 2048 * i;
            if (ROPE && !half)
                copy_16(address(to + 8 * PIECE_BYTES), a.rope_keys + i64(slots[i] / PAGE_SIZE) * a.rope_stride +
                                                           slots[i] % PAGE_SIZE * 64 + 8 * piece);
            UNROLL
            for (int p = 4 * half; p < 4 * half + 4; p++) {
                if (IS_FP8) *reinterpret_cast<uint4 *>(to + p * PIECE_BYTES) = fp8_to_bf16(narrow[i][p]);
                else copy_16(address(to + p * PIECE_BYTES), latents[i] + 128 * p);
            }
        }
        filled.arrive_after_copies();
        if (IS_FP8) publish_shared(), filled.arrive();
    }
}

INLINE void gather(const Arguments &a, Shared &s) {
    for (u32 index = blockIdx.x, turn = 0, items = 0; index < a.num_tokens * a.num_splits; index += gridDim.x) {
        Item item(a, index);
        if (item.first >= item.stop) continue;
        const int *table =
            MAX_KEYS ? a.lists + i64(item.token) * MAX_KEYS : a.page_tables + i64(a.slots[item.token]) * a.table_width;
        // Past `stop` the last key is repeated, since other entries may hold NaNs.
        auto key_at = [&](int start, int i) -> u32 {
            return min(start + 16 * i + int(threadIdx.x % 128 / 8), item.stop - 1);
        };
        u32 entries[4];
        auto look_up = [&](int start) {
            UNROLL
            for (int i = 0; i < 4; i++) entries[i] = table[key_at(start, i) / (MAX_KEYS ? 1 : PAGE_SIZE)];
        };
        look_up(item.first);
        for (int start = item.first; start < item.stop; start += 64, turn++) {
            u32 slots[4];
            UNROLL
            for (int i = 0; i < 4; i++)
                slots[i] = MAX_KEYS ? entries[i] : entries[i] * PAGE_SIZE + key_at(start, i) % PAGE_SIZE;
            look_up(start + 64);
            gather_tile(a, s, slots, turn);
            if (start == item.first) gather_queries(a, s, item, items++);
        }
    }
    finish_copies();
}

INLINE void score(float (&scores)[32], Shared &s, u32 turn) {
    u32 keys = operand(s.keys[turn % 2]), queries = operand(s.queries);
    UNROLL
    for (int half = 0; half < 2; half++) {
        s.halves[half].wait_until_filled(turn);
        wgmma_fence();
        UNROLL
        for (int p = 4 * half; p < (half ? PIECES : 4); p++) {
            UNROLL
            for (int k = 0; k < 4; k++)
                wgmma_bf16<false>(scores, queries + 512 * p + 2 * k, keys + 512 * p + 2 * k, p || k);
        }
        wgmma_commit();
    }
    wgmma_wait<0>();
    pin(scores);
}

// Adds a tile's weighted keys to one half of the rank, and frees that half of the tile.
template <int HALF>
INLINE void accumulate(float (&totals)[2][64], u32 (&weights)[16], float2 rescale, Shared &s, u32 turn) {
    if (__any_sync(ALL_LANES, rescale.x != 1 || rescale.y != 1)) {
        UNROLL
        for (int i = 0; i < 128; i++) totals[i / 64][i % 64] *= i / 2 % 2 ? rescale.y : rescale.x;
    }
    pin(totals[0]), pin(totals[1]), pin(weights);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 4; k++) {
        UNROLL
        for (int n = 0; n < 2; n++)
            wgmma_from_registers(totals[n], weights + 4 * k, operand(s.keys[turn % 2][4 * HALF + 2 * n]) + 128 * k,
                                 PIECE_BYTES);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(totals[0]), pin(totals[1]), pin(weights);
    s.halves[HALF].release(turn);
}

// The partial attention of a thread's first or second head. Null if the token has no such head.
INLINE bf16 *output_of(const Arguments &a, const Item &item, int h) {
    int head = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * h;
    return head < HEADS ? a.out + (i64(item.split) * a.num_tokens * HEADS + item.place(a, head)) * (512 + TAIL)
                        : nullptr;
}

// Neighbouring lanes swap half of their pairs, so that four lanes write a whole sector.
template <int HALF>
INLINE void store_half(const float (&totals)[2][64], float2 factor, const Arguments &a, const Item &item) {
    bool is_odd = threadIdx.x % 2;
    UNROLL
    for (int h = 0; h < 2; h++) {
        bf16 *out = output_of(a, item, h);
        float by = h ? factor.y : factor.x;
        UNROLL
        for (int j = 0; j < 16; j++) {
            const float *sums = totals[j / 8] + j % 8 * 8 + 2 * h;
            u32 low = to_bf16(sums[0] * by, sums[1] * by), high = to_bf16(sums[4] * by, sums[5] * by);
            u32 got = __shfl_xor_sync(ALL_LANES, is_odd ? low : high, 1);
            if (out)
                *reinterpret_cast<uint2 *>(out + 256 * HALF + 16 * j + 8 * is_odd + threadIdx.x % 4 / 2 * 4) =
                    is_odd ? uint2{got, high} : uint2{low, got};
        }
    }
}

// Turns scores into weights, and returns the factor by which each head's earlier sums shrink.
INLINE float2 weigh(float (&scores)[32], float (&peaks)[2], float (&sums)[2], int num_keys, float scale) {
    if (num_keys < 64) {
        UNROLL
        for (int i = 0; i < 32; i++)
            if (i / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2 >= num_keys) scores[i] = -INFINITE;
    }
    float rescale[2];
    UNROLL
    for (int h = 0; h < 2; h++) {
        float highest = -INFINITE;
        UNROLL
        for (int j = 0; j < 8; j++) highest = fmaxf(highest, fmaxf(scores[4 * j + 2 * h], scores[4 * j + 2 * h + 1]));
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2)) * scale;
        float peak = highest > peaks[h] + HEADROOM ? highest : peaks[h];
        rescale[h] = power_of_2(peaks[h] - peak), peaks[h] = peak, sums[h] *= rescale[h];
    }
    UNROLL
    for (int i = 0; i < 32; i++) sums[i / 2 % 2] += scores[i] = power_of_2(scores[i] * scale - peaks[i / 2 % 2]);
    return {rescale[0], rescale[1]};
}

INLINE void attend_first_half(const Arguments &a, Shared &s) {
    for (u32 index = blockIdx.x, turn = 0, items = 0; index < a.num_tokens * a.num_splits; index += gridDim.x) {
        Item item(a, index);
        float totals[2][64] = {}, peaks[2] = {-INFINITE, -INFINITE}, sums[2] = {};
        float2 factor = {};
        if (item.first < item.stop) s.queries_ring.wait_until_filled(items);
        for (int start = item.first; start < item.stop; start += 64, turn++) {
            bool is_last = start + 64 >= item.stop;
            float scores[32];
            score(scores, s, turn);
            if (is_last) s.queries_ring.release(items++);
            float2 rescale = weigh(scores, peaks, sums, item.stop - start, a.scale);
            if (is_last) {
                sums[0] = sum_of_four_lanes(sums[0]), sums[1] = sum_of_four_lanes(sums[1]);
                factor = {reciprocal(sums[0]), reciprocal(sums[1])};
            }
            u32 weights[16];
            UNROLL
            for (int i = 0; i < 16; i++) weights[i] = to_bf16(scores[2 * i], scores[2 * i + 1]);
            Barrier &filled = s.weights_ring.wait_for_room(turn);
            UNROLL
            for (int k = 0; k < 4; k++)
                s.weights[k][threadIdx.x] = {weights[4 * k], weights[4 * k + 1], weights[4 * k + 2],
                                             weights[4 * k + 3]};
            s.factors[threadIdx.x] = {rescale.x, rescale.y, factor.x, factor.y};
            filled.arrive_as_warp();
            accumulate<0>(totals, weights, rescale, s, turn);
        }
        store_half<0>(totals, factor, a, item);
        UNROLL
        for (int h = 0; h < 2; h++)
            if (bf16 *out = output_of(a, item, h); out && threadIdx.x % 4 == 0)
                *reinterpret_cast<float *>(out + 512) = peaks[h] + __log2f(sums[h]);
    }
}

INLINE void attend_second_half(const Arguments &a, Shared &s) {
    for (u32 index = blockIdx.x, turn = 0; index < a.num_tokens * a.num_splits; index += gridDim.x) {
        Item item(a, index);
        float totals[2][64] = {};
        float4 factors = {};
        for (int start = item.first; start < item.stop; start += 64, turn++) {
            u32 weights[16];
            s.weights_ring.wait_until_filled(turn);
            UNROLL
            for (int k = 0; k < 4; k++) {
                uint4 four = s.weights[k][threadIdx.x % 128];
                UNROLL
                for (int i = 0; i < 4; i++) weights[4 * k + i] = word(four, i);
            }
            factors = s.factors[threadIdx.x % 128];
            s.weights_ring.release(turn);
            s.halves[1].wait_until_filled(turn);
            accumulate<1>(totals, weights, {factors.x, factors.y}, s, turn);
        }
        store_half<1>(totals, {factors.z, factors.w}, a, item);
    }
}

extern "C" __global__ __launch_bounds__(384, 1) void partial_attention(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared>();
    if (threadIdx.x < 2) s.halves[threadIdx.x].start(IS_FP8 ? 256 : 128, 4);
    if (threadIdx.x == 2) s.queries_ring.start(128, 4), s.weights_ring.start(4, 4);
    __syncthreads();
    pdl_wait();
    int warpgroup = warp_index() / 4;
    if (warpgroup == 0) take_registers<208>(), attend_first_half(a, s);
    else if (warpgroup == 1) take_registers<184>(), attend_second_half(a, s);
    else give_up_registers<112>(), gather(a, s);
}
