// What the skinny GEMMs share. With few rows, all that counts is to read the weights fast.
//
// A tile has 64 weight rows on the MMA's 64-wide side, and ROWS rows of x on its narrow side. A step is 128 bytes of k,
// and a stage of the ring holds STAGE_STEPS of them.

#include "instructions.cuh"
#include "routes.cuh"

constexpr int SUMS = ROWS / 2;

// A thread has two weight rows. Its sum i belongs to number i / 2 % 2 of them, and to this row of x.
INLINE int row_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Calls `pause` after each step.
template <class Pause>
INLINE void fetch_stage(u8 (&to)[STAGE_STEPS][64 * 128], const TensorMap &weight, int step, int box, Barrier &filled,
                        Pause pause) {
    filled.arrive_expecting(sizeof(to));
    UNROLL
    for (int j = 0; j < STAGE_STEPS; j++) copy_box_once(address(to[j]), weight, 128 * (step + j), box, filled), pause();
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
