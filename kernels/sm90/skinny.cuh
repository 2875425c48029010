// What the skinny GEMMs share. With few rows, all that counts is to read the weights fast.
//
// A tile has 64 weight rows on the MMA's 64-wide side, and ROWS rows of x on its narrow side. A step is 128 bytes of k,
// and a stage of the ring holds STAGE_STEPS of them.

#include "instructions.cuh"

constexpr int SUMS = ROWS / 2;

// A thread has two weight rows. Its sum i belongs to number i / 2 % 2 of them, and to this row of x.
INLINE int row_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// There is a block for each route, so nothing need sort them first. Of one expert's routes, the block of every ROWS-th
// takes its own and the next ROWS - 1. Returns the expert and the number of routes, which is 0 for the other blocks.
// Each warp calls it.
INLINE int2 take_routes(const int *expert_ids, int num_routes, int (&routes)[ROWS]) {
    constexpr int LOADS = MAX_ROUTES / 32 + 1;
    int lane = threadIdx.x % 32, block_route = blockIdx.y, expert = __ldcg(expert_ids + block_route), before = 0,
        count = 0;
    bool is_alike[LOADS];
    UNROLL
    for (int i = 0; i < LOADS; i++)
        is_alike[i] =
            (__ldcg(expert_ids + min(32 * i + lane, num_routes - 1)) == expert) & (32 * i + lane < num_routes);
    UNROLL
    for (int i = 0; i < LOADS; i++) {
        int route = 32 * i + lane;
        u32 later = __ballot_sync(ALL_LANES, is_alike[i] && route >= block_route);
        int place = count + __popc(later & (1u << lane) - 1);
        if (later >> lane & 1 && place < ROWS) routes[place] = route;
        before += __popc(__ballot_sync(ALL_LANES, is_alike[i] && route < block_route)), count += __popc(later);
    }
    __syncwarp();
    return {expert, before % ROWS ? 0 : min(count, ROWS)};
}

INLINE void fetch_stage(u8 (&to)[STAGE_STEPS][64 * 128], const TensorMap &weight, int step, int box, Barrier &filled) {
    filled.arrive_expecting(sizeof(to));
    UNROLL
    for (int j = 0; j < STAGE_STEPS; j++) copy_box_once(address(to[j]), weight, 128 * (step + j), box, filled);
}

// `block_scale(j, i)` is that of sum i in the stage's step j. Wide steps are closed one by one, so that the first is
// scaled while the second is multiplied. Narrow ones are interleaved, which hides their latency.
template <class Scale> INLINE void add_stage(float (&totals)[SUMS], u32 weights, u32 x, Scale block_scale) {
    constexpr int TOGETHER = ROWS > 16 ? 1 : STAGE_STEPS;
    static_assert(STAGE_STEPS <= 2 * TOGETHER);
    float parts[STAGE_STEPS][SUMS];
    UNROLL
    for (int first = 0; first < STAGE_STEPS; first += TOGETHER) {
        wgmma_fence();
        UNROLL
        for (int i = 0; i < 4 * TOGETHER; i++) {
            int j = first + i % TOGETHER, k = i / TOGETHER;
            if (FORMAT == PLAIN) wgmma_bf16<false>(parts[j], weights + 512 * j + 2 * k, x + 8 * ROWS * j + 2 * k, k);
            else wgmma_fp8(parts[j], weights + 512 * j + 2 * k, x + 8 * ROWS * j + 2 * k, k);
        }
        wgmma_commit();
    }
    UNROLL
    for (int j = 0; j < STAGE_STEPS; j++) {
        float factors[SUMS];
        UNROLL
        for (int i = 0; i < SUMS; i++) factors[i] = FORMAT == BY_BLOCK ? block_scale(j, i) : 1;
        if (FORMAT == BY_BLOCK && ROWS > 16) pin(factors);
        if (j + TOGETHER < STAGE_STEPS) wgmma_wait<1>();
        else if (j % TOGETHER == 0) wgmma_wait<0>();
        pin(parts[j]);
        UNROLL
        for (int i = 0; i < SUMS; i++) totals[i] += parts[j][i] * factors[i];
    }
}
