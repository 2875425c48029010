// MLA's ways into and out of the latent space, for few tokens: each head's x [tokens, K] times its weights [N, K].
//
// The time is all latency. So a block takes only 64 columns of one head, for up to 8 tokens, and has their weights in
// registers before the previous kernel has ended. It also does the work of a kernel that would come before it:
//
// - With ROPE, x has so many more columns, which are rotated and follow the output's N.
// - If it MERGES, x is the sum of an attention's parts, as in splits.py. A block then takes one token.

#include "instructions.cuh"

constexpr int THREADS = 256, TOKENS = MERGES ? 1 : 8, TILES = N / 64;

struct Arguments {
    const bf16 *weights, *x;
    const float *cos_sin, *parts, *log_sums;
    bf16 *out;
    int num_tokens, num_splits, x_head_stride, x_token_stride, out_head_stride, out_token_stride;
};

using Rows = uint4[TOKENS][K / 8 + 4]; // padded for the banks

INLINE void fetch_rows(const Arguments &a, Rows &rows, int head, int first_token) {
    int row = threadIdx.x / 32, token = first_token + row;
    if (token >= a.num_tokens) return;
    const bf16 *x = a.x + head * a.x_head_stride + token * a.x_token_stride;
    for (int piece = threadIdx.x % 32; piece < K / 8; piece += 32) copy_16(address(&rows[row][piece]), x + 8 * piece);
    if (int pair = threadIdx.x % 32; blockIdx.x % TILES == 0 && 2 * pair < ROPE) {
        float2 end = from_bf16(__ldcg(reinterpret_cast<const u32 *>(x + K) + pair));
        float2 turn = __ldcg(reinterpret_cast<const float2 *>(a.cos_sin + token * ROPE) + pair);
        reinterpret_cast<u32 *>(a.out + head * a.out_head_stride + token * a.out_token_stride + N)[pair] =
            to_bf16(end.x * turn.x - end.y * turn.y, end.y * turn.x + end.x * turn.y);
    }
    finish_copies();
}

// A thread has four columns of every other part. Those with a key come first, and the others may hold anything.
INLINE void merge_parts(const Arguments &a, Rows &rows, int head, int token) {
    int lane = threadIdx.x % 32, piece = threadIdx.x / 32 * 16 + lane % 16,
        first = (token * HEADS + head) * a.num_splits;
    float4 parts[16], total = {};
    auto load = [&](int start, int stop) {
        UNROLL
        for (int i = 0; i < 16; i++)
            if (int split = start + 2 * i + lane / 16; split < stop)
                parts[i] = __ldcg(reinterpret_cast<const float4 *>(a.parts + (first + split) * K) + piece);
    };
    float logs[4], peak = -INFINITE, sum = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        logs[i] = 32 * i + lane < a.num_splits ? __ldcg(a.log_sums + first + 32 * i + lane) : -INFINITE;
    load(0, a.num_splits);
    int count = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        peak = fmaxf(peak, logs[i]), count += __popc(__ballot_sync(ALL_LANES, logs[i] != -INFINITE));
    UNROLL
    for (int lanes = 1; lanes < 32; lanes *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, lanes));
    _Pragma("unroll 1")
    for (int start = 0; start < count; start += 32) {
        if (start) load(start, count);
        float weights = power_of_2(logs[0] - peak);
        logs[0] = logs[1], logs[1] = logs[2], logs[2] = logs[3];
        UNROLL
        for (int i = 0; i < 16; i++) {
            float weight = __shfl_sync(ALL_LANES, weights, 2 * i + lane / 16);
            if (start + 2 * i + lane / 16 >= count) continue;
            sum += weight;
            UNROLL
            for (int j = 0; j < 4; j++) word(total, j) += weight * word(parts[i], j);
        }
    }
    float factor = reciprocal(sum + __shfl_xor_sync(ALL_LANES, sum, 16));
    UNROLL
    for (int j = 0; j < 4; j++)
        word(total, j) = (word(total, j) + __shfl_xor_sync(ALL_LANES, word(total, j), 16)) * factor;
    if (lane < 16) reinterpret_cast<uint2 *>(rows)[piece] = {to_bf16(total.x, total.y), to_bf16(total.z, total.w)};
}

extern "C" __global__ __launch_bounds__(THREADS, MERGES ? 1 : 2) void head_gemm(const __grid_constant__ Arguments a) {
    static_assert(!MERGES || K == 2 * THREADS);
    __shared__ Rows rows;
    int head = blockIdx.x / TILES, column = blockIdx.x % TILES * 64 + threadIdx.x / 32 * 8,
        first_token = TOKENS * blockIdx.y;
    int line = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
    if (MERGES) pdl_release();
    uint4 weights[K / 32];
    UNROLL
    for (int i = 0; i < K / 32; i++)
        weights[i] =
            load_once(reinterpret_cast<const uint4 *>(a.weights + (head * N + column + line) * K) + 4 * i + quad);
    pdl_wait();
    if (MERGES) merge_parts(a, rows, head, first_token);
    else fetch_rows(a, rows, head, first_token);
    __syncthreads();

    // The tokens are half of an MMA's left side. Rows past the last token reach only outputs that are not stored.
    float sums[4][4] = {};
    UNROLL
    for (int i = 0; i < K / 32; i++) {
        uint4 x = rows[line % TOKENS][4 * i + quad];
        mma_bf16(sums[i % 2 * 2], {x.x, 0, x.y, 0}, weights[i].x, weights[i].y);
        mma_bf16(sums[i % 2 * 2 + 1], {x.z, 0, x.w, 0}, weights[i].z, weights[i].w);
    }
    auto total = [&](int i) { return (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]); };
    if (int token = first_token + line; line < TOKENS && token < a.num_tokens)
        reinterpret_cast<u32 *>(a.out + head * a.out_head_stride + token * a.out_token_stride + column)[quad] =
            to_bf16(total(0), total(1));
}
