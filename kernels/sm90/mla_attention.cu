// Absorbed MLA in bf16, with a rank of 512: q [HEADS, tokens, 512 + ROPE] to [HEADS, tokens, 512].
//
// Every token gathers its own keys from L2, and that limits the speed. So blocks are persistent, and four warps of each
// do nothing but gather, without a pause between tokens. The other four multiply, with 64 keys on the MMA's 64-wide
// side in both GEMMs. A tile of keys is filled and freed in two halves of the rank, so that the gathering seldom waits
// for room.
//
// The MMA's narrow side has N columns: WIDTH for the heads of each token. Two neighbouring tokens that attend to all
// before them go as a pair if they fit, and so gather once. That changes no bit of either's result.

#include "instructions.cuh"
#include "mla.cuh"

constexpr int WIDTH = HEADS <= 16 ? 16 : MAX_N, ROPE_PIECES = ROPE / 64; // a piece is 64 columns

struct Shared {
    u8 keys[2][8 + ROPE_PIECES][64 * 128], queries[2][8 + ROPE_PIECES][MAX_N * 128], weights[2][MAX_N * 128];
    float by_warp[4][MAX_N];
    Ring<2> halves[2];
};

// A pair has the keys of its second token. It is the item of one of the two, alternately, so that all blocks get as
// many.
struct Item : Split {
    bool is_pair = false, is_left_to_partner = false;

    INLINE Item(const Arguments &a, int index) : Split(a, index) {
        int position = a.positions[token];
        if (WIDTH < MAX_N && a.num_tokens > gridDim.x && a.num_splits == 1 && (token | 1) < a.num_tokens) {
            int other = a.positions[token ^ 1], second = token % 2 ? position : other;
            is_pair = (slot == a.slots[token ^ 1]) & (position + other == 2 * second - 1) &
                      (!COUNT || (second + 1) / POOL <= COUNT);
            if ((is_pair = __shfl_sync(ALL_LANES, is_pair, 0)))
                is_left_to_partner = (token + token / 2 * 2 / gridDim.x) % 2, token &= ~1, position = second;
        }
        take_share(a, position);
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
        if (item.is_left_to_partner || item.first >= item.stop) continue;
        Gatherer<2> gatherer(a, item);
        for (int start = item.first; start < item.stop; start += 64, turn++) {
            gatherer.locate(start);
            if (turn == 0) gatherer.prefetch_tile(), pdl_wait();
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
                        copy_16(to + 8192 * p + 2048 * i, gatherer.latents[i] + 128 * p);
                    if (ROPE && !half) copy_16(to + 8192 * 8 + 2048 * i, gatherer.rope_keys[i]);
                }
                filled.arrive_after_copies();
            }
        }
        items++;
    }
    finish_copies();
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
    join_by_column<N>(sums, s.by_warp, [](float x, float y) { return x + y; });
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
            int part = item.part(a, column_of(column_index(i)));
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
            raise_peaks<N>(scores, peaks, s.by_warp, [&](int h, float rescale) {
                sums[h] *= rescale;
                UNROLL
                for (int p = 0; p < 8; p++)
                    totals[p][h / 2 * 4 + h % 2] *= rescale, totals[p][h / 2 * 4 + h % 2 + 2] *= rescale;
            });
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
        else if (threadIdx.x < HEADS) a.log_sums[item.part(a, threadIdx.x)] = -INFINITE;
    }
}

extern "C" __global__ __launch_bounds__(256, 1) void mla_attention(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared>();
    if (threadIdx.x < 2) s.halves[threadIdx.x].start(128, 4);
    __syncthreads();
    if (!a.has_keys_early || warp_index() < 4) pdl_wait();
    if (warp_index() < 4) attend(a, s);
    else gather(a, s);
}
