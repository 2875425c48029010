// DSA's scores for one sequence: FP8 q [tokens, 32, 128] against paged FP8 keys, to float32 [tokens, keys].
//
// A block keeps the queries of 8 tokens, and goes through `span` keys, which lie on the MMA's 64-wide side. Queries are
// shuffled so that a thread has all 32 heads of one token, and keys so that it has two neighbours. The sum over heads
// then needs no other thread. Two blocks share a multiprocessor, so some of their warps sum while others multiply.

#include "instructions.cuh"

constexpr int STAGES = 4;

struct Arguments {
    const u8 *q;
    const float *weights;
    const u8 *keys;
    const int *positions, *slots, *page_tables;
    float *scores;
    int first_token, num_tokens, table_width, scores_width, page_stride, span;
};

struct Shared {
    u8 queries[2][128 * 128], keys[STAGES][128 * 128];
};

extern "C" __global__ __launch_bounds__(256, 2) void index_scores(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared, 96>();
    int tile_token = 8 * blockIdx.x, last_token = a.first_token + min(tile_token + 8, a.num_tokens) - 1;
    int seen = (a.positions[last_token] + 1) / POOL, first = blockIdx.y * a.span, stop = min(first + a.span, seen);
    if (seen <= COUNT || first >= stop) return;
    const int *table = a.page_tables + i64(a.slots[last_token]) * a.table_width;
    int group = warp_index() / 4, line = threadIdx.x / 8, piece = threadIdx.x % 8;

    UNROLL
    for (int token = 0; token < 8; token++)
        copy_16(address(s.queries[token / 4]) + swizzled(line / 2 * 8 + token % 4 * 2 + line % 2, piece),
                a.q + i64(min(a.first_token + tile_token + token, last_token)) * 4096 + 16 * threadIdx.x);
    // A thread copies its piece of four keys, which share a page. Keys past `stop` give scores that are not read.
    auto page_at = [&](int start) { return __ldg(table + u32(min(start + 4 * line, stop - 1)) / PAGE_KEYS); };
    auto fetch = [&](int start, int page) {
        const u8 *from = a.keys + i64(page) * a.page_stride + u32(start + 4 * line) % PAGE_KEYS * 128 + 16 * piece;
        u32 to = address(s.keys[u32(start) / 128 % STAGES]);
        if (start < stop) {
            UNROLL
            for (int i = 0; i < 4; i++)
                copy_16(to + swizzled(line / 4 * 16 + i % 2 * 8 + line % 4 * 2 + i / 2, piece), from + 128 * i);
        }
        close_copies();
    };
    int pages[STAGES];
    UNROLL
    for (int i = 0; i < STAGES; i++) pages[i] = page_at(first + 128 * i);
    UNROLL
    for (int i = 0; i < STAGES - 1; i++) fetch(first + 128 * i, pages[i]);
    int page = pages[STAGES - 1], token = tile_token + 4 * group + threadIdx.x % 4,
        thread_key = threadIdx.x % 128 / 4 * 2;

    float weights[32]; // halved, since x + |x| is twice relu(x), at twice the rate of a maximum
    UNROLL
    for (int head = 0; head < 32; head++)
        weights[head] = __ldg(a.weights + min(a.first_token + token, last_token) * 32 + head) / 2;
    float *out = a.scores + i64(token) * a.scores_width + thread_key;
    int thread_stop = token < a.num_tokens ? a.scores_width - thread_key : 0;
    for (int start = first; start < stop; start += 128) {
        wait_for_copies<STAGES - 2>();
        publish_shared();
        __syncthreads();
        UNROLL
        for (int half = 0; half < 2; half++) {
            float dots[64], sums[4] = {};
            wgmma_fence();
            UNROLL
            for (int k = 0; k < 4; k++)
                wgmma_fp8(dots, operand(s.keys) + u32(start) / 128 % STAGES * 1024 + 512 * half + 2 * k,
                          operand(s.queries[group]) + 2 * k, k);
            wgmma_commit();
            if (!half) fetch(start + 128 * (STAGES - 1), page), page = page_at(start + 128 * STAGES);
            wgmma_wait<0>();
            pin(dots);
            UNROLL
            for (int i = 0; i < 64; i++) sums[i % 4] += (dots[i] + fabsf(dots[i])) * weights[i / 4 * 2 + i % 2];
            if (start + 64 * half < thread_stop)
                *reinterpret_cast<float2 *>(out + start + 64 * half) = {sums[0] + sums[1], sums[2] + sums[3]};
        }
    }
}
