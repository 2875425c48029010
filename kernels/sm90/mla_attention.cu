// Absorbed MLA in bf16, with a rank of 512: q [HEADS, tokens, 512 + ROPE] to [HEADS, tokens, 512].
//
// Every token gathers its own keys from L2, and that limits the speed. So blocks are persistent, and four warps of each
// do nothing but gather, without a pause between tokens. The other four multiply, with 64 keys on the MMA's 64-wide
// side in both GEMMs. A tile of keys is filled and freed in two halves of the rank, so that the gathering seldom waits
// for room.
//
// Softmax weights are measured against a running maximum that moves only when a score passes it by HEADROOM. Most tiles
// then need no maximum across warps, and no rescaling.
//
// The MMA's narrow side has N columns: WIDTH for the heads of each token. Two neighbouring tokens that attend to all
// before them go as a pair if they fit, and so gather once. That changes no bit of either's result.

#include "instructions.cuh"

constexpr int MAX_N = 32, WIDTH = HEADS <= 16 ? 16 : MAX_N, ROPE_PIECES = ROPE / 64; // a piece is 64 columns
constexpr float HEADROOM = 8;

struct Arguments {
    const bf16 *q, *latents, *rope_keys;
    const int *positions, *slots, *page_tables, *selected;
    bf16 *out;
    float *parts, *log_sums;
    int num_tokens, num_splits, table_width, latent_stride, rope_stride;
    float scale;
};

struct Shared {
    u8 keys[2][8 + ROPE_PIECES][64 * 128], queries[2][8 + ROPE_PIECES][MAX_N * 128], weights[2][MAX_N * 128];
    float by_warp[4][MAX_N];
    Ring<2> halves[2];
};

// One split of a token's keys. Those are its selected pools, if any, and then the positions just before its own.
// A pair has the keys of its second token. It is the item of one of the two, alternately, so that all blocks get as
// many.
struct Item {
    int token, slot, split, first, stop, num_selected, skipped;
    bool is_pair = false, is_left_to_partner = false;

    // A prompt's first tokens are the shortest, and come last so that the blocks end together.
    INLINE Item(const Arguments &a, int index)
        : token(a.num_tokens - 1 - index / a.num_splits), slot(a.slots[token]), split(index % a.num_splits) {
        int position = a.positions[token];
        if (WIDTH < MAX_N && a.num_tokens > gridDim.x && a.num_splits == 1 && (token | 1) < a.num_tokens) {
            int other = a.positions[token ^ 1], second = token % 2 ? position : other;
            is_pair = (slot == a.slots[token ^ 1]) & (position + other == 2 * second - 1) &
                      (!COUNT || (second + 1) / POOL <= COUNT);
            if ((is_pair = __shfl_sync(ALL_LANES, is_pair, 0)))
                is_left_to_partner = (token + token / 2 * 2 / gridDim.x) % 2, token &= ~1, position = second;
        }
        int seen = __shfl_sync(ALL_LANES, position, 0) + 1;
        num_selected = seen / POOL > COUNT ? COUNT * POOL : 0;
        int num_keys = num_selected ? num_selected + seen % POOL : seen;
        int share = (num_keys + 64 * a.num_splits - 1) / (64 * a.num_splits) * 64;
        first = split * share, stop = min(first + share, num_keys), skipped = seen - num_keys;
    }

    // Where a column lies in `q` and in `out`, counted in heads.
    INLINE i64 place(const Arguments &a, int column) const {
        return i64(min(column % WIDTH, HEADS - 1)) * a.num_tokens + token + column / WIDTH;
    }
};

INLINE void gather(const Arguments &a, Shared &s) {
    int line = threadIdx.x % 128 / 8, piece = threadIdx.x % 8;
    for (u32 index = blockIdx.x, turn = 0, items = 0; index < a.num_tokens * a.num_splits; index += gridDim.x) {
        Item item(a, index);
        const int *table = a.page_tables + i64(item.slot) * a.table_width;
        if (item.is_left_to_partner || item.first >= item.stop) continue;
        // Past `stop` the last key is repeated, since other entries may hold NaNs.
        auto key_at = [&](int start, int i) -> u32 { return min(start + 16 * i + line, item.stop - 1); };
        u32 entries[4];
        auto look_up = [&](int start) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                u32 key = key_at(start, i);
                entries[i] = __ldg(key < item.num_selected ? a.selected + i64(item.token) * COUNT + key / POOL
                                                           : table + (key + item.skipped) / PAGE_SIZE);
            }
        };
        look_up(item.first);
        for (int start = item.first; start < item.stop; start += 64, turn++) {
            const bf16 *latents[4], *rope_keys[4];
            UNROLL
            for (int i = 0; i < 4; i++) {
                u32 key = key_at(start, i);
                u32 cache_index = key < item.num_selected ? entries[i] + key % POOL
                                                          : entries[i] * PAGE_SIZE + (key + item.skipped) % PAGE_SIZE;
                latents[i] = a.latents + i64(cache_index / PAGE_SIZE) * a.latent_stride +
                             cache_index % PAGE_SIZE * 512 + 8 * piece;
                rope_keys[i] = a.rope_keys + i64(cache_index / PAGE_SIZE) * a.rope_stride +
                               cache_index % PAGE_SIZE * 64 + 8 * piece;
            }
            look_up(start + 64);
            u32 to = address(s.keys[turn % 2]) + swizzled(line, piece);
            UNROLL
            for (int half = 0; half < 2; half++) {
                Barrier &filled = s.halves[half].wait_for_room(turn);
                if (!half && start == item.first) {
                    for (int column = line; column < WIDTH << item.is_pair; column += 16) {
                        UNROLL
                        for (int p = 0; p < 8 + ROPE_PIECES; p++)
                            copy_16(address(s.queries[items % 2][p]) + swizzled(column, piece),
                                    a.q + item.place(a, column) * (512 + ROPE) + 64 * p + 8 * piece);
                    }
                }
                UNROLL
                for (int i = 0; i < 4; i++) {
                    UNROLL
                    for (int p = 4 * half; p < 4 * half + 4; p++)
                        copy_16(to + 8192 * p + 2048 * i, latents[i] + 64 * p);
                    if (ROPE && !half) copy_16(to + 8192 * 8 + 2048 * i, rope_keys[i]);
                }
                filled.arrive_after_copies();
            }
        }
        items++;
    }
    finish_copies();
}

// A thread has N / 4 columns. Sum i of an MMA belongs to its column `column_index(i)`.
INLINE int column_index(int i) { return i / 4 * 2 + i % 2; }
INLINE int column_of(int h) { return h / 2 * 8 + threadIdx.x % 4 * 2 + h % 2; }

// Reduces over all four warps. They must synchronise once more before the next call.
template <int N, class Join> INLINE void join_by_column(float (&values)[N / 4], Shared &s, Join join) {
    UNROLL
    for (int h = 0; h < N / 4; h++) {
        UNROLL
        for (int lanes = 4; lanes < 32; lanes *= 2)
            values[h] = join(values[h], __shfl_xor_sync(ALL_LANES, values[h], lanes));
        if (threadIdx.x % 32 < 4) s.by_warp[threadIdx.x / 32][column_of(h)] = values[h];
    }
    sync_warpgroup();
    UNROLL
    for (int h = 0; h < N / 4; h++) {
        const float *parts = &s.by_warp[0][column_of(h)];
        values[h] = join(join(parts[0], parts[MAX_N]), join(parts[2 * MAX_N], parts[3 * MAX_N]));
    }
}

// Stores an MMA's sums [64, N] as a tile [N, 64] in bf16.
template <int N> INLINE void store_by_column(const u8 *tile, const float (&x)[N / 2]) {
    int lane = threadIdx.x % 32;
    UNROLL
    for (int i = 0; i < N / 2; i += 8)
        store_blocks_transposed(address(tile) +
                                    swizzled(2 * i + lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 2 + lane / 8 % 2),
                                to_bf16(x[i], x[i + 1]), to_bf16(x[i + 2], x[i + 3]), to_bf16(x[i + 4], x[i + 5]),
                                to_bf16(x[i + 6], x[i + 7]));
}

template <int N> INLINE void score(float (&scores)[N / 2], Shared &s, u32 turn, u32 items) {
    u32 keys = operand(s.keys[turn % 2]), queries = operand(s.queries[items % 2]);
    UNROLL
    for (int half = 0; half < 2; half++) {
        s.halves[half].wait_until_filled(turn);
        wgmma_fence();
        UNROLL
        for (int p = 4 * half; p < (half ? 8 + ROPE_PIECES : 4); p++) {
            UNROLL
            for (int k = 0; k < 4; k++)
                wgmma_bf16<false>(scores, keys + 512 * p + 2 * k, queries + 8 * MAX_N * p + 2 * k, p || k);
        }
        wgmma_commit();
    }
    wgmma_wait<0>();
    pin(scores);
}

// The output is staged in the second half of the last tile of keys.
template <int N>
INLINE void finish(float (&totals)[8][N / 2], float (&peaks)[N / 4], float (&sums)[N / 4], const Arguments &a,
                   Shared &s, const Item &item, u32 turn) {
    join_by_column<N>(sums, s, [](float x, float y) { return x + y; });
    UNROLL
    for (int p = 0; p < 8; p++) {
        UNROLL
        for (int i = 0; i < N / 2; i++) totals[p][i] *= reciprocal(sums[column_index(i)]);
    }
    if (N == WIDTH && a.num_splits > 1) {
        int line = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        UNROLL
        for (int i = 0; i < N / 2; i++) {
            if (column_of(column_index(i)) >= HEADS) continue;
            int part = (item.token * HEADS + column_of(column_index(i))) * a.num_splits + item.split;
            if (line == 0) a.log_sums[part] = peaks[column_index(i)] + __log2f(sums[column_index(i)]);
            UNROLL
            for (int p = 0; p < 8; p++) a.parts[part * 512 + 64 * p + line + i / 2 % 2 * 8] = totals[p][i];
        }
        return;
    }
    const u8 *staged = s.keys[turn % 2][4];
    UNROLL
    for (int p = 0; p < 8; p++) store_by_column<N>(staged + N * 128 * p, totals[p]);
    sync_warpgroup();
    int piece = threadIdx.x % 64;
    for (int column = threadIdx.x / 64; column < N; column += 2)
        if (column % WIDTH < HEADS)
            reinterpret_cast<uint4 *>(a.out + item.place(a, column) * 512)[piece] =
                *reinterpret_cast<const uint4 *>(staged + N * 128 * (piece / 8) + swizzled(column, piece % 8));
}

template <int N> INLINE void attend_to(const Item &item, const Arguments &a, Shared &s, u32 &turn, u32 items) {
    int line = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    float totals[8][N / 2] = {}, sums[N / 4] = {}, peaks[N / 4];
    UNROLL
    for (int h = 0; h < N / 4; h++) peaks[h] = -INFINITE;
    for (int start = item.first; start < item.stop; start += 64, turn++) {
        float scores[N / 2], weights[N / 2];
        score<N>(scores, s, turn, items);
        bool passes = false;
        UNROLL
        for (int i = 0; i < N / 2; i++) {
            int stop = item.stop - (2 * i < N - WIDTH); // a pair's first token has one key less
            scores[i] = start + line + i / 2 % 2 * 8 < stop ? scores[i] * a.scale : -INFINITE;
            passes |= scores[i] > peaks[column_index(i)] + HEADROOM;
        }
        auto weigh = [&] {
            UNROLL
            for (int i = 0; i < N / 2; i++) weights[i] = power_of_2(scores[i] - peaks[column_index(i)]);
            store_by_column<N>(s.weights[turn % 2], weights);
            publish_shared();
        };
        weigh();
        if (sync_warpgroup_any(passes)) {
            float higher[N / 4];
            UNROLL
            for (int h = 0; h < N / 4; h++)
                higher[h] = fmaxf(peaks[h], fmaxf(scores[h / 2 * 4 + h % 2], scores[h / 2 * 4 + h % 2 + 2]));
            join_by_column<N>(higher, s, [](float x, float y) { return fmaxf(x, y); });
            UNROLL
            for (int h = 0; h < N / 4; h++) {
                if (higher[h] <= peaks[h] + HEADROOM) higher[h] = peaks[h]; // whatever the other columns do
                float rescale = power_of_2(peaks[h] - higher[h]);
                peaks[h] = higher[h], sums[h] *= rescale;
                UNROLL
                for (int p = 0; p < 8; p++)
                    totals[p][h / 2 * 4 + h % 2] *= rescale, totals[p][h / 2 * 4 + h % 2 + 2] *= rescale;
            }
            weigh();
            sync_warpgroup();
        }
        UNROLL
        for (int p = 0; p < 8; p++) pin(totals[p]);
        wgmma_fence();
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int k = 0; k < 4; k++) {
                UNROLL
                for (int p = 4 * half; p < 4 * half + 4; p++)
                    wgmma_bf16<true>(totals[p], operand(s.keys[turn % 2]) + 512 * p + 128 * k,
                                     operand(s.weights[turn % 2]) + 2 * k, true);
            }
            wgmma_commit();
        }
        UNROLL
        for (int i = 0; i < N / 2; i++) sums[column_index(i)] += weights[i];
        wgmma_wait<1>();
        s.halves[0].release(turn);
        wgmma_wait<0>();
        UNROLL
        for (int p = 0; p < 8; p++) pin(totals[p]);
        if (start + 64 < item.stop) s.halves[1].release(turn);
    }
    finish<N>(totals, peaks, sums, a, s, item, turn - 1);
    s.halves[1].release(turn - 1);
}

INLINE void attend(const Arguments &a, Shared &s) {
    for (u32 index = blockIdx.x, turn = 0, items = 0; index < a.num_tokens * a.num_splits; index += gridDim.x) {
        Item item(a, index);
        if (item.is_left_to_partner) continue;
        if (item.is_pair) attend_to<MAX_N>(item, a, s, turn, items++);
        else if (item.first < item.stop) attend_to<WIDTH>(item, a, s, turn, items++);
        else if (threadIdx.x < HEADS)
            a.log_sums[(item.token * HEADS + threadIdx.x) * a.num_splits + item.split] = -INFINITE;
    }
}

extern "C" __global__ __launch_bounds__(256, 1) void mla_attention(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared>();
    if (threadIdx.x < 2) s.halves[threadIdx.x].start(128, 4);
    __syncthreads();
    pdl_wait();
    if (warp_index() < 4) attend(a, s);
    else gather(a, s);
}
