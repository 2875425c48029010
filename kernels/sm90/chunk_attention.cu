// Causal GQA for chunks, over the paged cache: q [tokens, HEADS, 128] to out of the same shape.
//
// A block takes one head of up to 128 tokens of one sequence, and goes through 128 keys at a time, from the last to the
// first. One warp issues the TMA copies. Two warpgroups have 64 tokens each, and alternate on the tensor cores. In its
// turn, a warpgroup starts the next keys' scores and the previous keys' weighted values. It then works on the softmax
// while the other has the tensor cores.

#include "instructions.cuh"

constexpr int STAGES = 3, BOXES = 128 / BOX_KEYS, HALF_BYTES = 128 * 128;

struct Arguments {
    TensorMap cache;
    const uint4 *q;
    uint4 *out;
    const int2 *tiles; // first token, and number of tokens
    const int *positions, *slots, *page_tables;
    int table_width;
    float log2_scale;
};

using Tile = u8[2][HALF_BYTES]; // by half of the width

struct Shared {
    Tile q, keys[STAGES], values[STAGES];
    Ring<STAGES> key_ring, value_ring;
};

struct Job {
    int first_token, count, last_position, key_tiles;
};

// Boxes past the last position repeat the box that holds it.
INLINE void fetch(const Arguments &a, Shared &s, Job job) {
    int lane = threadIdx.x % 32, box = lane / 2 % BOXES, half = lane % 2;
    int column = 256 * (blockIdx.x / (HEADS / KEY_HEADS)) + 128 * half;
    const int *table = a.page_tables + i64(a.slots[job.first_token]) * a.table_width;
    for (int turn = 0; turn < job.key_tiles; turn++) {
        int position = min((job.key_tiles - 1 - turn) * BOXES + box, job.last_position / BOX_KEYS) * BOX_KEYS;
        int page = table[position / PAGE_SIZE];
        auto fill = [&](Tile &tile, Barrier &filled, int first) {
            if (lane == 0) filled.arrive_expecting(sizeof(Tile));
            __syncwarp();
            if (lane < 2 * BOXES)
                copy_box(address(tile[half]) + 128 * BOX_KEYS * box, a.cache, first, page, filled,
                         position % PAGE_SIZE);
        };
        fill(s.keys[turn % STAGES], s.key_ring.wait_for_room(turn), column);
        fill(s.values[turn % STAGES], s.value_ring.wait_for_room(turn), column + 256 * KEY_HEADS);
    }
}

// A warp moves its own 16 tokens, in pieces of 16 bytes. `move` gets a token, and the piece's place here and in memory.
template <class Move> INLINE void for_pieces(Shared &s, Job job, int warp, Move move) {
    UNROLL
    for (int i = 0; i < 8; i++) {
        int token = 16 * warp + 2 * i + threadIdx.x % 32 / 16, piece = threadIdx.x % 16;
        i64 place = (i64(job.first_token + min(token, job.count - 1)) * HEADS + blockIdx.x) * 16 + piece;
        move(token, s.q[piece / 8] + swizzled(token, piece % 8), place);
    }
}

INLINE void start_scores(float (&scores)[64], Shared &s, int turn, int group) {
    u32 q = operand(s.q) + 512 * group, keys = operand(s.keys) + turn % STAGES * (sizeof(Tile) / 16);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 8; k++) {
        int offset = k / 4 * (HALF_BYTES / 16) + k % 4 * 2;
        wgmma_bf16<false>(scores, q + offset, keys + offset, k);
    }
    wgmma_commit();
}

INLINE void start_values(float (&totals)[64], u32 (&weights)[32], Shared &s, int turn) {
    u32 values = operand(s.values) + turn % STAGES * (sizeof(Tile) / 16);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 8; k++) wgmma_from_registers(totals, weights + 4 * k, values + 128 * k, HALF_BYTES);
    wgmma_commit();
}

// The running softmax of a thread's two tokens.
struct Softmax {
    int positions[2];
    float peaks[2] = {-1e30f, -1e30f}; // finite, since a token may see none of the last keys
    float sums[2] = {}, rescales[2];

    INLINE void hide_later(float (&scores)[64], int first_key) {
        int seen[2] = {positions[0] - first_key - int(threadIdx.x % 4 * 2),
                       positions[1] - first_key - int(threadIdx.x % 4 * 2)};
        UNROLL
        for (int i = 0; i < 64; i++) scores[i] = i / 4 * 8 + i % 2 <= seen[i / 2 % 2] ? scores[i] : -INFINITE;
    }

    INLINE void weigh(float (&scores)[64], float scale) {
        float new_peaks[2] = {peaks[0], peaks[1]}, offsets[2];
        UNROLL
        for (int i = 0; i < 64; i++) new_peaks[i / 2 % 2] = fmaxf(new_peaks[i / 2 % 2], scores[i]);
        UNROLL
        for (int h = 0; h < 2; h++) {
            UNROLL
            for (int lanes = 1; lanes < 4; lanes *= 2)
                new_peaks[h] = fmaxf(new_peaks[h], __shfl_xor_sync(ALL_LANES, new_peaks[h], lanes));
            sums[h] *= rescales[h] = power_of_2((peaks[h] - new_peaks[h]) * scale);
            peaks[h] = new_peaks[h], offsets[h] = -new_peaks[h] * scale;
        }
        UNROLL
        for (int i = 0; i < 64; i++) sums[i / 2 % 2] += scores[i] = power_of_2(scores[i] * scale + offsets[i / 2 % 2]);
    }
};

INLINE void narrow(u32 (&weights)[32], const float (&scores)[64]) {
    UNROLL
    for (int i = 0; i < 32; i++) weights[i] = to_bf16(scores[2 * i], scores[2 * i + 1]);
}

// Entries of the cache past the last position may hold NaNs, which a weight of 0 would not hide. Both groups do this.
INLINE void clear_later_values(Shared &s, Job job, int group) {
    s.value_ring.wait_until_filled(0);
    for (int piece = 16 * (job.last_position % 128 + 1) + threadIdx.x % 128; piece < 16 * 128; piece += 128)
        reinterpret_cast<uint4 *>(s.values[0][piece % 2])[piece / 2] = {};
    publish_shared();
    sync_warpgroup(1 + group);
}

INLINE void attend(const Arguments &a, Shared &s, Job job, int warp) {
    int group = warp / 4, line = 16 * warp + threadIdx.x % 32 / 4, first_position = job.last_position + 1 - job.count;
    Softmax softmax{{min(first_position + line, job.last_position), min(first_position + line + 8, job.last_position)}};
    float scores[64], totals[64] = {};
    u32 weights[32];
    for_pieces(s, job, warp, [&](int, u8 *here, i64 place) { copy_16(address(here), a.q + place); });
    finish_copies(), publish_shared();
    sync_warpgroup(1 + group);

    s.key_ring.wait_until_filled(0);
    start_scores(scores, s, 0, group);
    wgmma_wait<0>();
    pin(scores);
    s.key_ring.release(0);
    softmax.hide_later(scores, 128 * (job.key_tiles - 1));
    softmax.weigh(scores, a.log2_scale);
    narrow(weights, scores);
    clear_later_values(s, job, group);
    if (group == 1) pass_turn(0);
    _Pragma("unroll 1")
    for (int turn = 1; turn < job.key_tiles; turn++) {
        s.key_ring.wait_until_filled(turn);
        wait_for_turn(group);
        pin(totals), pin(weights);
        start_scores(scores, s, turn, group);
        start_values(totals, weights, s, turn - 1);
        pass_turn(1 - group);
        wgmma_wait<1>();
        pin(scores);
        s.key_ring.release(turn);
        if (turn == 1) softmax.hide_later(scores, 128 * (job.key_tiles - 2));
        softmax.weigh(scores, a.log2_scale);
        pin(scores);
        s.value_ring.wait_until_filled(turn); // here, it also keeps the compiler from moving the next wait up
        wgmma_wait<0>();
        pin(totals), pin(weights);
        s.value_ring.release(turn - 1);
        if (__any_sync(ALL_LANES, softmax.rescales[0] != 1 || softmax.rescales[1] != 1)) {
            UNROLL
            for (int i = 0; i < 64; i++) totals[i] *= softmax.rescales[i / 2 % 2];
        }
        narrow(weights, scores);
    }
    if (group == 0) wait_for_turn(0); // so that no barrier is left half-way
    pin(totals), pin(weights);
    start_values(totals, weights, s, job.key_tiles - 1);
    wgmma_wait<0>();
    pin(totals);

    UNROLL
    for (int h = 0; h < 2; h++) {
        float factor = reciprocal(sum_of_four_lanes(softmax.sums[h]));
        UNROLL
        for (int piece = 0; piece < 16; piece++)
            reinterpret_cast<u32 *>(s.q[piece / 8] + swizzled(line + 8 * h, piece % 8))[threadIdx.x % 4] =
                to_bf16(totals[4 * piece + 2 * h] * factor, totals[4 * piece + 2 * h + 1] * factor);
    }
    __syncwarp();
    for_pieces(s, job, warp, [&](int token, u8 *here, i64 place) {
        if (token < job.count) a.out[place] = *reinterpret_cast<uint4 *>(here);
    });
}

extern "C" __global__ __launch_bounds__(384, 1) void chunk_attention(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared>();
    if (threadIdx.x == 0) s.key_ring.start(1, 8), s.value_ring.start(1, 8), publish_shared();
    __syncthreads();
    pdl_wait();
    int2 tile = a.tiles[blockIdx.y];
    int last_position = __shfl_sync(ALL_LANES, a.positions[tile.x] + tile.y - 1, 0);
    Job job = {tile.x, tile.y, last_position, last_position / 128 + 1};
    if (int warp = warp_index(); warp < 8) {
        take_registers<232>();
        attend(a, s, job, warp);
    } else {
        give_up_registers<40>();
        if (warp == 8) fetch(a, s, job);
    }
}
