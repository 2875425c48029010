// MLA's expanded form, over keys and values [keys, HEADS, 256] that are not paged. A key's last 64 columns come from
// the rope keys [keys, 64], which all heads share.
//
// A block takes one head of up to 128 tokens, and one split of the keys that they see. One warp issues the TMA copies
// for keys, and one for values. Heads go in groups whose keys stay in L2. Within a group the tokens with the most keys
// come first, so that the GPU ends on short blocks.

#include "instructions.cuh"

constexpr int WIDTH = 256, KEYS = 80, STAGES = 2;
constexpr bool IS_FP16 = false;

#include "flash_attention.cuh"

struct Arguments {
    TensorMap keys, rope_keys, values;
    const uint4 *q;  // [tokens, HEADS, 256]
    uint4 *out;      // [tokens, splits, HEADS, 256]
    float *log_sums; // [tokens, splits, HEADS]
    int num_tokens, num_keys, num_splits, group_heads;
    int first_position; // the last key that the first token sees, if there are so many
    float log2_scale;
};

struct Job {
    int first_token, count, head, split, key_tiles, stop_key;
};

// TMA gives zeros for keys past the last.
INLINE void fetch(Tile (&tiles)[STAGES], Ring<STAGES> &ring, const TensorMap &heads, const TensorMap *rope_keys,
                  Job job) {
    _Pragma("unroll 1")
    for (int turn = 0; turn < job.key_tiles; turn++) {
        Barrier &filled = ring.wait_for_room(turn);
        filled.arrive_expecting(sizeof(Tile));
        int first_key = job.stop_key - KEYS * (1 + turn);
        UNROLL
        for (int box = 0; box < 4; box++) {
            u32 to = address(tiles[turn % STAGES][box]);
            if (box == 3 && rope_keys) copy_box(to, *rope_keys, 0, 0, filled, first_key);
            else copy_box(to, heads, 512 * job.head + 128 * box, 0, filled, first_key);
        }
    }
}

INLINE int last_key_of(const Arguments &a, int token) { return min(a.first_position + token, a.num_keys - 1); }

INLINE void attend(const Arguments &a, Shared &s, Job job, int warp) {
    int group = warp / 4, line = 16 * warp + threadIdx.x % 32 / 4;
    for_pieces(s, warp, [&](int token, int piece, u8 *here) {
        copy_16(address(here),
                a.q + (i64(job.first_token + min(token, job.count - 1)) * HEADS + job.head) * 32 + piece);
    });
    finish_copies();
    publish_shared();
    sync_warpgroup(1 + group);

    Softmax softmax{{last_key_of(a, job.first_token + line), last_key_of(a, job.first_token + line + 8)}};
    Totals totals = {};
    float log_sums[2];
    attend_to_tiles(totals, softmax, s, group, job.stop_key, job.key_tiles, a.log2_scale, [] {});
    softmax.finish(totals, log_sums, a.log2_scale);

    auto row_of = [&](int token) {
        return (i64(job.first_token + token) * a.num_splits + job.split) * HEADS + job.head;
    };
    UNROLL
    for (int h = 0; h < 2; h++)
        if (line + 8 * h < job.count) a.log_sums[row_of(line + 8 * h)] = log_sums[h];
    replace_queries(s, totals, line);
    for_pieces(s, warp, [&](int token, int piece, u8 *here) {
        if (token < job.count) a.out[row_of(token) * 32 + piece] = *reinterpret_cast<uint4 *>(here);
    });
}

extern "C" __global__ __launch_bounds__(384, 1) void expanded_attention(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared>();
    if (threadIdx.x == 0) s.key_ring.start(1, 8), s.value_ring.start(1, 8), publish_shared();
    __syncthreads();
    pdl_wait();
    int first_token = 128 * ((gridDim.x - 1 - blockIdx.x) / a.group_heads),
        count = min(128, a.num_tokens - first_token);
    int head = blockIdx.y / a.num_splits * a.group_heads + blockIdx.x % a.group_heads,
        split = blockIdx.y % a.num_splits;
    int key_tiles = last_key_of(a, first_token + count - 1) / KEYS + 1;
    int first = key_tiles * split / a.num_splits, stop = key_tiles * (split + 1) / a.num_splits;
    Job job = {first_token, count, head, split, stop - first, KEYS * stop};
    if (int warp = warp_index(); warp < 8) {
        take_registers<240>();
        attend(a, s, job, warp);
    } else {
        give_up_registers<24>();
        if (threadIdx.x == 32 * 8) fetch(s.keys, s.key_ring, a.keys, &a.rope_keys, job);
        else if (threadIdx.x == 32 * 9) fetch(s.values, s.value_ring, a.values, nullptr, job);
    }
}
