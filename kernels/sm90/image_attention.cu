// The vision tower's attention, in which each patch sees all: q, keys and values are [patches, heads, 64].
//
// A block takes one head of up to 128 patches. One warp issues the TMA copies for keys, and one for values. The blocks
// of a head follow each other, so its keys stay in L2.

#include "instructions.cuh"

constexpr int WIDTH = 64, KEYS = 128, STAGES = 4;
constexpr bool IS_FP16 = false;

#include "flash_attention.cuh"

struct Arguments {
    TensorMap keys, values;
    const uint4 *q;
    uint4 *out;
    int num_patches, q_stride; // from patch to patch, in pieces of 16 bytes
    float log2_scale;
};

// TMA gives zeros for keys past the last.
INLINE void fetch(Tile (&tiles)[STAGES], Ring<STAGES> &ring, const TensorMap &heads, int key_tiles) {
    _Pragma("unroll 1")
    for (int turn = 0; turn < key_tiles; turn++) {
        Barrier &filled = ring.wait_for_room(turn);
        filled.arrive_expecting(sizeof(Tile));
        copy_box(address(tiles[turn % STAGES]), heads, 128 * blockIdx.y, 0, filled, KEYS * (key_tiles - 1 - turn));
    }
}

INLINE void attend(const Arguments &a, Shared &s, int key_tiles, int warp) {
    int group = warp / 4, first_patch = 128 * blockIdx.x, last_patch = a.num_patches - 1, head = blockIdx.y;
    for_pieces(s, warp, [&](int patch, int piece, u8 *here) {
        copy_16(address(here), a.q + i64(min(first_patch + patch, last_patch)) * a.q_stride + 8 * head + piece);
    });
    finish_copies();
    publish_shared();
    sync_warpgroup(1 + group);

    Softmax softmax{{last_patch, last_patch}};
    Totals totals = {};
    float log_sums[2];
    attend_to_tiles(totals, softmax, s, group, KEYS * key_tiles, key_tiles, a.log2_scale, [] {});
    softmax.finish(totals, log_sums, a.log2_scale);

    replace_queries(s, totals, 16 * warp + threadIdx.x % 32 / 4);
    for_pieces(s, warp, [&](int patch, int piece, u8 *here) {
        if (first_patch + patch <= last_patch)
            a.out[(i64(first_patch + patch) * gridDim.y + head) * 8 + piece] = *reinterpret_cast<uint4 *>(here);
    });
}

extern "C" __global__ __launch_bounds__(384, 1) void image_attention(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared>();
    if (threadIdx.x == 0) s.key_ring.start(1, 8), s.value_ring.start(1, 8), publish_shared();
    __syncthreads();
    pdl_wait();
    int key_tiles = (a.num_patches + KEYS - 1) / KEYS;
    if (int warp = warp_index(); warp < 8) {
        take_registers<240>();
        attend(a, s, key_tiles, warp);
    } else {
        give_up_registers<24>();
        if (threadIdx.x == 32 * 8) fetch(s.keys, s.key_ring, a.keys, key_tiles);
        else if (threadIdx.x == 32 * 9) fetch(s.values, s.value_ring, a.values, key_tiles);
    }
}
