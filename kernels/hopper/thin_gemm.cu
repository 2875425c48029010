// The product of gemm.cu for tiles of ROWS rows, 16 or 32, where all that counts is to read the weights fast.
//
// A block takes only 64 weight rows (when GATED, 32 of gate and 32 of up), as the wide side of the product, so that
// even a small matrix occupies much of the card. It starts to fetch them while the kernel before it still runs. Four
// warps multiply, four gather the rows and their scales, and one drives the copy engine.

#include "instructions.cuh"

constexpr int SUMS = ROWS / 2, ROUNDS = STEPS / STAGE_STEPS; // a step is 128 bytes of k

struct Arguments {
    TensorMap weight;
    const u8 *x;
    const float *x_scale, *weight_scale;
    const bf16 *bias;
    bf16 *out;
    const int *routes, *tiles;
    int num_rows, n;
    float limit;
};

struct Shared {
    u8 weights[STAGES][STAGE_STEPS][64 * 128], x[STAGES][STAGE_STEPS][ROWS * 128];
    float x_scales[STAGES][STAGE_STEPS][ROWS], weight_scales[STAGES][STAGE_STEPS][2];
    Ring<STAGES> ring;
};

struct Tile {
    int first, count, column, weight_row;

    INLINE int route(const Arguments &a, int row) const {
        return row = first + min(row, count - 1), TOP_K ? a.routes[row] : row;
    }
    INLINE int x_row(const Arguments &a, int row) const {
        return GATED ? route(a, row) / max(1, TOP_K) : first + min(row, count - 1);
    }
    INLINE int out_row(const Arguments &a, int row) const { return GATED ? first + row : route(a, row); }
};

INLINE void fetch_weights(const Arguments &a, Shared &s, Tile tile) {
    for (u32 turn = 0; turn < ROUNDS; turn++) {
        Barrier &filled = s.ring.wait_for_room(turn);
        filled.arrive_expecting(sizeof(s.weights[0]));
        UNROLL
        for (int i = 0; i < STAGE_STEPS; i++)
            copy_box(address(s.weights[turn % STAGES][i]), a.weight, 128 * (STAGE_STEPS * turn + i),
                     tile.weight_row / (GATED ? 8 : 16), filled);
    }
}

// Rows past the tile's last keep whatever the stage held. They reach only outputs that are not stored.
INLINE void fetch_rows(const Arguments &a, Shared &s, Tile tile) {
    int thread = threadIdx.x % 128;
    const u8 *rows[ROWS / 16];
    UNROLL
    for (int i = 0; i < ROWS / 16; i++)
        rows[i] = a.x + tile.x_row(a, 16 * i + thread / 8) * (STEPS * 128) + thread % 8 * 16;
    const float *x_scale = a.x_scale + tile.x_row(a, thread % ROWS) * STEPS + thread / ROWS;
    const float *weight_scale =
        a.weight_scale + (tile.weight_row + (GATED ? thread % 2 * a.n / 2 : 0)) / 128 * STEPS + thread / 2;
    for (u32 turn = 0; turn < ROUNDS; turn++) {
        Barrier &filled = s.ring.wait_for_room(turn);
        int stage = turn % STAGES, step = STAGE_STEPS * turn;
        UNROLL
        for (int i = 0; i < ROWS / 16; i++) {
            UNROLL
            for (int j = 0; j < STAGE_STEPS; j++)
                if (16 * i + thread / 8 < tile.count)
                    copy_16(address(s.x[stage][j]) + 2048 * i + swizzled(thread / 8, thread % 8),
                            rows[i] + 128 * (step + j));
        }
        if (FORMAT == BY_BLOCK && thread < STAGE_STEPS * ROWS)
            copy_4(address(s.x_scales[stage]) + 4 * thread, x_scale + step);
        if (FORMAT == BY_BLOCK && thread < STAGE_STEPS * 2)
            copy_4(address(s.weight_scales[stage]) + 4 * thread, weight_scale + step);
        filled.arrive_after_copies();
    }
    finish_copies();
}

INLINE void multiply(const Arguments &a, Shared &s, Tile tile) {
    // A thread has two weight rows. Sum i is of `weight_rows[i / 2 % 2]` and the tile's row `row_of(i)`.
    int offset = threadIdx.x / 32 * (GATED ? 8 : 16) + threadIdx.x % 32 / 4;
    int weight_rows[2] = {tile.weight_row + offset, tile.weight_row + offset + (GATED ? a.n / 2 : 8)}, out_rows[SUMS];
    auto row_of = [](int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; };
    float totals[SUMS] = {}, scales[SUMS], biases[2];
    UNROLL
    for (int i = 0; i < SUMS; i++) {
        out_rows[i] = tile.out_row(a, row_of(i));
        scales[i] =
            FORMAT == BY_CHANNEL ? a.x_scale[tile.x_row(a, row_of(i))] * a.weight_scale[weight_rows[i / 2 % 2]] : 1;
    }
    UNROLL
    for (int h = 0; h < 2; h++) biases[h] = a.bias ? from_bf16(a.bias[weight_rows[h]]).x : 0;

    for (u32 turn = 0; turn < ROUNDS; turn++) {
        int stage = turn % STAGES;
        float parts[STAGE_STEPS][SUMS];
        s.ring.wait_until_filled(turn);
        open_products();
        UNROLL
        for (int k = 0; k < 4; k++) {
            UNROLL
            for (int j = 0; j < STAGE_STEPS; j++) {
                int step = stage * STAGE_STEPS + j;
                u32 weights = operand(s.weights) + 512 * step + 2 * k, x = operand(s.x) + 8 * ROWS * step + 2 * k;
                if (FORMAT == PLAIN) product_bf16<false>(parts[j], weights, x, k);
                else product_fp8(parts[j], weights, x, k);
            }
        }
        close_products();
        wait_for_products<0>();
        UNROLL
        for (int j = 0; j < STAGE_STEPS; j++) {
            pin(parts[j]);
            UNROLL
            for (int i = 0; i < SUMS; i++)
                totals[i] += parts[j][i] * (FORMAT == BY_BLOCK ? s.x_scales[stage][j][row_of(i)] *
                                                                     s.weight_scales[stage][j][GATED * (i / 2 % 2)]
                                                               : 1);
        }
        s.ring.release(turn);
    }

    auto result = [&](int i) { return totals[i] * scales[i] + biases[i / 2 % 2]; };
    UNROLL
    for (int i = 0; i < SUMS; i++) {
        if (row_of(i) >= tile.count || GATED && i / 2 % 2) continue;
        a.out[i64(out_rows[i]) * (GATED ? a.n / 2 : a.n) + tile.column + offset + i / 2 % 2 * 8] =
            to_bf16(GATED ? swiglu(result(i), result(i | 2), a.limit) : result(i), 0);
    }
}

extern "C" __global__ __launch_bounds__(288, 2) void thin_gemm(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared, KIBIBYTES>();
    if (threadIdx.x == 0) s.ring.start(128 + 1, 4), publish_shared();
    __syncthreads();
    // The experts' second product may read `tiles` at once, since the first has waited for them.
    if (TOP_K && GATED) follow();
    int column = (GATED ? 32 : 64) * blockIdx.x, warp = warp_index();
    const int *entry = a.tiles + 3 * blockIdx.y;
    Tile tile = {int(ROWS * blockIdx.y), min(ROWS, a.num_rows - int(ROWS * blockIdx.y)), column, column};
    if (TOP_K) tile = {__ldcg(entry + 1), __ldcg(entry + 2) - __ldcg(entry + 1), column, __ldcg(entry) * a.n + column};
    if (!tile.count) return;
    if (threadIdx.x == 256) fetch_weights(a, s, tile);
    follow();
    if (warp < 4) multiply(a, s, tile);
    else if (warp < 8) fetch_rows(a, s, tile);
}
