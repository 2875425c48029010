// Causal GQA for chunks, over the paged cache: q [tokens, HEADS, 128] to out of the same shape.
//
// A block takes one head of up to 128 tokens of one sequence. One warp issues the TMA copies.
//
// Few tokens after a long context make too few blocks, so their keys are split, and splits.py merges the parts.
//
// An FP8 cache is fetched by four warps, which widen it on its way through their registers. All is then in fp16.
// That takes an eighth longer, so the launcher widens the context of long chunks beforehand.

#include "instructions.cuh"

constexpr int WIDTH = 128, KEYS = 128, STAGES = 3, BOXES = KEYS / BOX_KEYS;
constexpr bool IS_FP16 = IS_FP8;

#include "flash_attention.cuh"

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

// Entries of the cache past the last position may hold NaNs, which a weight of 0 would not hide. Both groups do this.
INLINE void clear_later_values(Shared &s, Job job, int group) {
    if (job.stop_key <= job.last_position) return;
    for (int piece = 16 * (job.last_position % 128 + 1) + threadIdx.x % 128; piece < 16 * 128; piece += 128)
        reinterpret_cast<uint4 *>(s.values[0][piece % 2])[piece / 2] = {};
    publish_shared();
    sync_warpgroup(1 + group);
}

INLINE void store_parts(const float (&outputs)[64], const float (&log_sums)[2], const Arguments &a, Job job, int line) {
    UNROLL
    for (int h = 0; h < 2; h++) {
        if (line + 8 * h >= job.count) continue;
        int part = job.part(a, line + 8 * h);
        a.log_sums[part] = log_sums[h];
        UNROLL
        for (int piece = 0; piece < 16; piece++)
            reinterpret_cast<float2 *>(a.parts + 128 * part + 8 * piece_at(piece))[threadIdx.x % 4] = {
                outputs[4 * piece + 2 * h], outputs[4 * piece + 2 * h + 1]};
    }
}

INLINE void attend(const Arguments &a, Shared &s, Job job, int warp) {
    int group = warp / 4, line = 16 * warp + threadIdx.x % 32 / 4, first_position = job.last_position + 1 - job.count;
    auto place_of = [&](int token, int piece) {
        return (i64(job.first_token + min(token, job.count - 1)) * HEADS + blockIdx.x) * 16 + piece_at(piece);
    };
    for_pieces(s, warp, [&](int token, int piece, u8 *here) { copy_16(address(here), a.q + place_of(token, piece)); });
    finish_copies();
    if (IS_FP8)
        for_pieces(s, warp, [&](int, int, u8 *here) {
            uint4 &eight = *reinterpret_cast<uint4 *>(here);
            eight = {bf16_to_fp16(eight.x), bf16_to_fp16(eight.y), bf16_to_fp16(eight.z), bf16_to_fp16(eight.w)};
        });
    publish_shared();
    sync_warpgroup(1 + group);

    Softmax softmax{{min(first_position + line, job.last_position), min(first_position + line + 8, job.last_position)}};
    Totals totals = {};
    float log_sums[2];
    attend_to_tiles(totals, softmax, s, group, job.stop_key, job.key_tiles, a.log2_scale,
                    [&] { clear_later_values(s, job, group); });
    softmax.finish(totals, log_sums, a.log2_scale);
    if (a.num_splits > 1) return store_parts(totals[0], log_sums, a, job, line);

    replace_queries(s, totals, line);
    for_pieces(s, warp, [&](int token, int piece, u8 *here) {
        if (token < job.count) a.out[place_of(token, piece)] = *reinterpret_cast<uint4 *>(here);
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
