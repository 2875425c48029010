// Sigmoid routing with no groups: logits [tokens, EXPERTS] to expert ids and weights [tokens, ROUTES].
//
// A block takes a token, and a thread an expert. Taking the best in turn would be a long chain, so each expert counts
// those that beat it: first within its warp, and then, if it is still among the TOP_K, among all warps' best.

#include "instructions.cuh"

constexpr int WARPS = (EXPERTS + 31) / 32, THREADS = 32 * WARPS, FINALISTS = 8 * WARPS;

struct Arguments {
    const float *logits, *bias;
    int *expert_ids;
    float *weights;
    float factor;
};

template <int COUNT> INLINE int count_better(const u64 *keys, u64 key) {
    int better = 0;
    UNROLL
    for (int i = 0; i < COUNT; i++) better += keys[i] > key;
    return better;
}

extern "C" __global__ __launch_bounds__(THREADS) void top_k(const __grid_constant__ Arguments a) {
    static_assert(TOP_K <= 8);
    __shared__ __align__(16) u64 keys[THREADS], finalists[FINALISTS];
    __shared__ float scores[THREADS];
    __shared__ int chosen[8];
    int thread = threadIdx.x, expert = min(thread, EXPERTS - 1);
    float bias = __ldg(a.bias + expert);
    asm volatile("" : "+f"(bias));
    pdl_wait();

    // No two keys are equal: ties go to the lower id, and the threads that are no expert come last.
    float score = scores[thread] = sigmoid(__ldcg(a.logits + i64(blockIdx.x) * EXPERTS + expert));
    int bits = __float_as_int(score + bias);
    u64 key = keys[thread] = u64(thread < EXPERTS ? bits ^ (bits >> 31 | 0x80000000) : 0) << 32 | ~u32(thread);
    __syncwarp();
    if (int place = count_better<32>(keys + thread / 32 * 32, key); place < 8) finalists[thread / 32 * 8 + place] = key;
    __syncthreads();

    key = finalists[thread / 4];
    int place = count_better<FINALISTS / 4>(finalists + thread % 4 * (FINALISTS / 4), key);
    place += __shfl_xor_sync(ALL_LANES, place, 1), place += __shfl_xor_sync(ALL_LANES, place, 2);
    if (place < TOP_K) chosen[place] = ~u32(key);
    __syncthreads();

    if (thread >= ROUTES) return;
    float sum = 1e-20f;
    UNROLL
    for (int i = 0; i < TOP_K; i++) sum += scores[chosen[i]];
    expert = thread < TOP_K ? chosen[thread] : EXPERTS;
    a.expert_ids[blockIdx.x * ROUTES + thread] = expert;
    a.weights[blockIdx.x * ROUTES + thread] =
        thread < TOP_K ? scores[expert] * (RENORMALISES ? reciprocal(sum) : 1) * a.factor : 1;
}
