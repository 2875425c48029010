// Causal GQA for chunks, over the paged cache: q [tokens, HEADS, 128] to out of the same shape.
//
// A block takes one head of up to 128 tokens of one sequence, and goes through 128 keys at a time, from the last to the
// first. One warp issues the TMA copies. Two warpgroups have 64 tokens each, and alternate on the tensor cores. In its
// turn, a warpgroup starts the next keys' scores and the previous keys' weighted values. It then works on the softmax
// while the other has the tensor cores.
//
// Few tokens after a long context make too few blocks, so their keys are split, and splits.py merges the parts.
//
// An FP8 cache is fetched by four warps, which widen it on its way through their registers. All is then in fp16.
// That takes an eighth longer, so the launcher widens the context of long chunks beforehand.

#include "instructions.cuh"

constexpr int STAGES = 3, BOXES = 128 / BOX_KEYS, HALF_BYTES = 128 * 128;

struct Arguments {
    TensorMap cache;
    const uint4 *q;
    const u8 *fp8_cache;
    uint4 *out;
    float *parts, *log_sums; // by token from `first_token` on, head and split
    const int2 *tiles;       // first token, and number of tokens
    const int *positions, *slots, *page_tables;
    int first_token, num_splits, table_width, page_stride;
    float log2_scale;
};

using Tile = u8[2][HALF_BYTES]; // by half of the width

struct Shared {
    Tile q, keys[STAGES], values[STAGES];
    Ring<STAGES> key_ring, value_ring;
};

struct Job {
    int first_token, count, last_position, split, key_tiles, stop_key;

    INLINE int first_key(int turn) const { return stop_key - 128 * (1 + turn); }
    INLINE int part(const Arguments &a, int token) const {
        return ((first_token - a.first_token + token) * HEADS + blockIdx.x) * a.num_splits + split;
    }
};

// Boxes past the last position repeat the box that holds it.
INLINE void fetch(const Arguments &a, Shared &s, Job job) {
    int lane = threadIdx.x % 32, box = lane / 2 % BOXES, half = lane % 2;
    int column = 256 * (blockIdx.x / (HEADS / KEY_HEADS)) + 128 * half;
    const int *table = a.page_tables + i64(a.slots[job.first_token]) * a.table_width;
    for (int turn = 0; turn < job.key_tiles; turn++) {
        int position = min(job.first_key(turn) / BOX_KEYS + box, job.last_position / BOX_KEYS) * BOX_KEYS;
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

// Which piece of a head lies at a tile's `place`. Widened FP8 is shuffled, so that it can be stored with no conflict.
INLINE int piece_at(int place) { return IS_FP8 ? place % 8 * 2 + place / 8 : place; }

// A thread takes 16 columns of eight neighbouring keys, and of their values. Those past the last position are of its
// page.
INLINE void fetch_fp8(const Arguments &a, Shared &s, Job job) {
    const int *table = a.page_tables + i64(a.slots[job.first_token]) * a.table_width;
    int line = threadIdx.x % 128 / 8, piece = threadIdx.x % 8;
    auto position_at = [&](int turn) -> u32 {
        return min(max(job.first_key(turn), 0) + 8 * line, job.last_position & ~7);
    };
    int page = table[position_at(0) / PAGE_SIZE];
    _Pragma("unroll 1")
    for (int turn = 0; turn < job.key_tiles; turn++) {
        const uint4 *from = reinterpret_cast<const uint4 *>(a.fp8_cache + i64(page) * a.page_stride) +
                            (position_at(turn) % PAGE_SIZE * 2 * KEY_HEADS + blockIdx.x / (HEADS / KEY_HEADS)) * 8;
        uint4 rows[16]; // a key, and then its value
        UNROLL
        for (int i = 0; i < 16; i++) rows[i] = load_once(from + 8 * KEY_HEADS * i + piece);
        page = table[position_at(turn + 1) / PAGE_SIZE];
        Barrier &keys_filled = s.key_ring.wait_for_room(turn), &values_filled = s.value_ring.wait_for_room(turn);
        UNROLL
        for (int i = 0; i < 32; i++) {
            uint2 low = fp8_to_fp16(word(rows[i / 2], i % 2 * 2)), high = fp8_to_fp16(word(rows[i / 2], i % 2 * 2 + 1));
            u8 *half = (i / 2 % 2 ? s.values : s.keys)[turn % STAGES][i % 2];
            *reinterpret_cast<uint4 *>(half + 1024 * line + swizzled(i / 4, piece)) = {low.x, low.y, high.x, high.y};
        }
        publish_shared(), keys_filled.arrive_as_warp(), values_filled.arrive_as_warp();
    }
}

// A warp moves its own 16 tokens, in pieces of 16 bytes. `move` gets a token, and the piece's place here and in memory.
template <class Move> INLINE void for_pieces(Shared &s, Job job, int warp, Move move) {
    UNROLL
    for (int i = 0; i < 8; i++) {
        int token = 16 * warp + 2 * i + threadIdx.x % 32 / 16, piece = threadIdx.x % 16;
        i64 place = (i64(job.first_token + min(token, job.count - 1)) * HEADS + blockIdx.x) * 16 + piece_at(piece);
        move(token, s.q[piece / 8] + swizzled(token, piece % 8), place);
    }
}

INLINE void start_scores(float (&scores)[64], Shared &s, int turn, int group) {
    u32 q = operand(s.q) + 512 * group, keys = operand(s.keys) + turn % STAGES * (sizeof(Tile) / 16);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 8; k++) {
        int offset = k / 4 * (HALF_BYTES / 16) + k % 4 * 2;
        if (IS_FP8) wgmma_fp16(scores, q + offset, keys + offset, k);
        else wgmma_bf16<false>(scores, q + offset, keys + offset, k);
    }
    wgmma_commit();
}

INLINE void start_values(float (&totals)[64], u32 (&weights)[32], Shared &s, int turn) {
    u32 values = operand(s.values) + turn % STAGES * (sizeof(Tile) / 16);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < 8; k++) {
        if (IS_FP8) wgmma_fp16_from_registers(totals, weights + 4 * k, values + 128 * k, HALF_BYTES);
        else wgmma_from_registers(totals, weights + 4 * k, values + 128 * k, HALF_BYTES);
    }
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
    for (int i = 0; i < 32; i++)
        weights[i] = IS_FP8 ? to_fp16(scores[2 * i], scores[2 * i + 1]) : to_bf16(scores[2 * i], scores[2 * i + 1]);
}

// Entries of the cache past the last position may hold NaNs, which a weight of 0 would not hide. Both groups do this.
INLINE void clear_later_values(Shared &s, Job job, int group) {
    if (job.stop_key <= job.last_position) return;
    for (int piece = 16 * (job.last_position % 128 + 1) + threadIdx.x % 128; piece < 16 * 128; piece += 128)
        reinterpret_cast<uint4 *>(s.values[0][piece % 2])[piece / 2] = {};
    publish_shared();
    sync_warpgroup(1 + group);
}

INLINE void store_parts(const float (&totals)[64], const Softmax &softmax, const Arguments &a, Job job, int line) {
    UNROLL
    for (int h = 0; h < 2; h++) {
        float sum = sum_of_four_lanes(softmax.sums[h]), factor = reciprocal(sum);
        if (line + 8 * h >= job.count) continue;
        int part = job.part(a, line + 8 * h);
        a.log_sums[part] = softmax.peaks[h] * a.log2_scale + __log2f(sum);
        UNROLL
        for (int piece = 0; piece < 16; piece++)
            reinterpret_cast<float2 *>(a.parts + 128 * part + 8 * piece_at(piece))[threadIdx.x % 4] = {
                totals[4 * piece + 2 * h] * factor, totals[4 * piece + 2 * h + 1] * factor};
    }
}

INLINE void attend(const Arguments &a, Shared &s, Job job, int warp) {
    int group = warp / 4, line = 16 * warp + threadIdx.x % 32 / 4, first_position = job.last_position + 1 - job.count;
    Softmax softmax{{min(first_position + line, job.last_position), min(first_position + line + 8, job.last_position)}};
    float scores[64], totals[64] = {};
    u32 weights[32];
    for_pieces(s, job, warp, [&](int, u8 *here, i64 place) { copy_16(address(here), a.q + place); });
    finish_copies();
    if (IS_FP8)
        for_pieces(s, job, warp, [&](int, u8 *here, i64) {
            uint4 &eight = *reinterpret_cast<uint4 *>(here);
            eight = {bf16_to_fp16(eight.x), bf16_to_fp16(eight.y), bf16_to_fp16(eight.z), bf16_to_fp16(eight.w)};
        });
    publish_shared();
    sync_warpgroup(1 + group);

    s.key_ring.wait_until_filled(0);
    start_scores(scores, s, 0, group);
    wgmma_wait<0>();
    pin(scores);
    s.key_ring.release(0);
    softmax.hide_later(scores, job.first_key(0));
    softmax.weigh(scores, a.log2_scale);
    narrow(weights, scores);
    s.value_ring.wait_until_filled(0);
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
        if (turn == 1) softmax.hide_later(scores, job.first_key(1));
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
    if (a.num_splits > 1) return store_parts(totals, softmax, a, job, line);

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
    if (threadIdx.x == 0) s.key_ring.start(IS_FP8 ? 4 : 1, 8), s.value_ring.start(IS_FP8 ? 4 : 1, 8), publish_shared();
    __syncthreads();
    pdl_wait();
    int2 tile = a.tiles[blockIdx.y / a.num_splits];
    int last_position = __shfl_sync(ALL_LANES, a.positions[tile.x] + tile.y - 1, 0), split = blockIdx.y % a.num_splits;
    int key_tiles = last_position / 128 + 1, first = key_tiles * split / a.num_splits;
    int stop = key_tiles * (split + 1) / a.num_splits;
    Job job = {tile.x, tile.y, last_position, split, stop - first, 128 * stop};
    if (first == stop) {
        if (threadIdx.x < job.count) a.log_sums[job.part(a, threadIdx.x)] = -INFINITE;
    } else if (int warp = warp_index(); warp < 8) {
        take_registers<IS_FP8 ? 200 : 232>();
        attend(a, s, job, warp);
    } else {
        give_up_registers<IS_FP8 ? 104 : 40>();
        if (IS_FP8) fetch_fp8(a, s, job);
        else if (warp == 8) fetch(a, s, job);
    }
}
