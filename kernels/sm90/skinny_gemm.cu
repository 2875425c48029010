// out [rows, n] = x [rows, k] times weight [n, k] transposed, for few rows: dense, or with TOP_K > 0 the experts' gate
// and up GEMM, whose output is in route order.
//
// A block takes one tile (when GATED, 32 rows of gate and 32 of up), and starts to fetch dense weights while the
// previous kernel still runs. Four warps multiply, four gather the rows and their scales, and one issues the TMA
// copies. So that even a small matrix occupies the GPU, a cluster of SPLITS blocks divides k. Each block then finishes
// every SPLITS-th row, and adds the parts in the blocks' order.

#include "skinny.cuh"

constexpr int SPLIT_STEPS = STEPS / SPLITS, ROUNDS = SPLIT_STEPS / STAGE_STEPS;
constexpr int COLUMNS = GATED ? 32 : 64, BLOCK_ROWS = (ROWS + SPLITS - 1) / SPLITS;

struct Arguments {
    TensorMap weight;
    const u8 *x;
    const float *x_scale, *weight_scale;
    const bf16 *bias;
    u8 *out;
    const int *expert_ids;
    int num_rows, n;
    float limit;
};

struct Shared {
    u8 weights[STAGES][STAGE_STEPS][64 * 128], x[STAGES][STAGE_STEPS][ROWS * 128];
    float parts[SPLITS][BLOCK_ROWS][64 + 4];                                 // by weight row, padded for the banks
    float x_scales[STAGES][STAGE_STEPS][ROWS], block_scales[SPLIT_STEPS][2]; // BY_BLOCK
    float row_scales[ROWS], channel_scales[64], biases[64];
    int routes[ROWS];
    volatile int has_begun;
    Ring<STAGES> ring;
    Barrier parts_in;
};

struct Tile {
    int count, column, first_weight_row, split;

    INLINE int out_row(const Shared &s, int row) const {
        return row = min(row, count - 1), TOP_K ? s.routes[row] : ROWS * blockIdx.y + row;
    }
    INLINE int x_row(const Shared &s, int row) const { return out_row(s, row) / max(1, TOP_K); }
    INLINE int weight_row(const Arguments &a, int row) const {
        return first_weight_row + (GATED ? row / 32 * (a.n / 2) + row % 32 : min(row, a.n - 1 - column));
    }
};

// While the previous kernel runs, a step is fetched only every PACE cycles. In one burst, the weights would fill the
// memory's queues, and that kernel's few loads would wait for as long as the early start had saved.
INLINE void fetch_weights(const Arguments &a, Shared &s, Tile tile) {
    auto pause = [&] {
        for (u32 start = clock(); PACE && !s.has_begun && u32(clock()) - start < PACE;) continue;
    };
    for (u32 turn = 0; turn < ROUNDS; turn++)
        fetch_stage(s.weights[turn % STAGES], a.weight, SPLIT_STEPS * tile.split + STAGE_STEPS * turn,
                    tile.first_weight_row / (GATED ? 8 : 16), s.ring.wait_for_room(turn), pause);
}

// Rows past the tile's last keep whatever the stage held. They reach only outputs that are not stored.
INLINE void fetch_rows(const Arguments &a, Shared &s, Tile tile) {
    int thread = threadIdx.x % 128, first = SPLIT_STEPS * tile.split;
    const u8 *rows[ROWS / 16];
    UNROLL
    for (int i = 0; i < ROWS / 16; i++)
        rows[i] = a.x + (tile.x_row(s, 16 * i + thread / 8) * STEPS + first) * 128 + thread % 8 * 16;
    const float *x_scale = a.x_scale + tile.x_row(s, thread % ROWS) * STEPS + first + thread / ROWS;
    pdl_wait();
    s.has_begun = true;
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
        static_assert(STAGE_STEPS * ROWS <= 128);
        if (FORMAT == BY_BLOCK && thread < STAGE_STEPS * ROWS)
            copy_4(address(s.x_scales[stage]) + 4 * thread, x_scale + step);
        filled.arrive_after_copies();
    }
    finish_copies();
}

INLINE void fetch_factors(const Arguments &a, Shared &s, Tile tile) {
    if (threadIdx.x < 64) {
        int row = tile.weight_row(a, threadIdx.x);
        s.channel_scales[threadIdx.x] = FORMAT == BY_CHANNEL ? a.weight_scale[row] : 1;
        s.biases[threadIdx.x] = a.bias ? from_bf16(a.bias[row]).x : 0;
    }
    for (int i = threadIdx.x; FORMAT == BY_BLOCK && i < 2 * SPLIT_STEPS; i += 128)
        s.block_scales[i / 2][i % 2] =
            a.weight_scale[tile.weight_row(a, i % 2 * 32) / 128 * STEPS + SPLIT_STEPS * tile.split + i / 2];
    sync_warpgroup();
}

INLINE void multiply(const Arguments &a, Shared &s, Tile tile, float (&totals)[SUMS]) {
    fetch_factors(a, s, tile);
    pdl_wait();
    float row_scale = FORMAT == BY_CHANNEL ? a.x_scale[tile.x_row(s, threadIdx.x)] : 1;
    _Pragma("unroll 1")
    for (u32 turn = 0; turn < ROUNDS; turn++) {
        int stage = turn % STAGES;
        s.ring.wait_until_filled(turn);
        add_stage(totals, operand(s.weights[stage]), operand(s.x[stage]), [&](int j, int i) {
            return s.x_scales[stage][j][row_of(i)] * s.block_scales[STAGE_STEPS * turn + j][GATED * (i / 2 % 2)];
        });
        s.ring.release(turn);
    }
    if (threadIdx.x < ROWS) s.row_scales[threadIdx.x] = row_scale;
}

INLINE void send_parts(const float (&totals)[SUMS], Shared &s, Tile tile) {
    int first = threadIdx.x / 32 * (GATED ? 8 : 16) + threadIdx.x % 32 / 4;
    UNROLL
    for (int i = 0; i < SUMS; i++) {
        float &part = s.parts[tile.split][row_of(i) / SPLITS][first + i / 2 % 2 * (GATED ? 32 : 8)];
        if (SPLITS == 1) part = totals[i];
        else if (row_of(i) < tile.count) send(row_of(i) % SPLITS, part, totals[i], s.parts_in);
    }
}

// A thread takes four neighbouring columns.
INLINE void finish(const Arguments &a, Shared &s, Tile tile) {
    int first = threadIdx.x % (COLUMNS / 4) * 4;
    UNROLL
    for (int start = 0; start < BLOCK_ROWS; start += 1024 / COLUMNS) {
        int block_row = start + threadIdx.x / (COLUMNS / 4), row = SPLITS * block_row + tile.split;
        if (row >= tile.count || tile.column + first >= a.n) return;
        auto result = [&](int column) {
            float total = s.parts[0][block_row][column];
            UNROLL
            for (int split = 1; split < SPLITS; split++) total += s.parts[split][block_row][column];
            return total * (s.row_scales[row] * s.channel_scales[column]) + s.biases[column];
        };
        float y[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            y[i] = GATED ? swiglu(result(first + i), result(32 + first + i), a.limit) : result(first + i);
        i64 place = i64(tile.out_row(s, row)) * (GATED ? a.n / 2 : a.n) + tile.column + first;
        if (IN_FLOAT32) *reinterpret_cast<float4 *>(a.out + 4 * place) = {y[0], y[1], y[2], y[3]};
        else *reinterpret_cast<uint2 *>(a.out + 2 * place) = {to_bf16(y[0], y[1]), to_bf16(y[2], y[3])};
    }
}

#if SPLITS > 1
#define CLUSTER __cluster_dims__(SPLITS, 1, 1)
#else
#define CLUSTER
#endif

extern "C" __global__ CLUSTER __launch_bounds__(288, RESIDENT) void skinny_gemm(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared, KIBIBYTES>();
    if (threadIdx.x == 0) s.ring.start(128 + 1, 4), s.parts_in.start(1), s.has_begun = false, publish_shared();
    __syncthreads();
    int column = blockIdx.x / SPLITS * COLUMNS, warp = warp_index();
    Tile tile = {min(ROWS, a.num_rows - int(ROWS * blockIdx.y)), column, column, int(blockIdx.x % SPLITS)};
    if (TOP_K) {
        pdl_wait();
        int2 work = take_routes(a.expert_ids, a.num_rows, s.routes);
        tile.first_weight_row += work.x * a.n, tile.count = work.y;
        if (!tile.count) return;
    }
    if (SPLITS > 1) arrive_in_cluster();
    float totals[SUMS] = {};
    if (warp < 4) multiply(a, s, tile, totals);
    else if (warp < 8) fetch_rows(a, s, tile);
    else if (threadIdx.x == 256) fetch_weights(a, s, tile);
    __syncwarp();
    if (SPLITS > 1) wait_for_cluster();
    if (warp < 4) send_parts(totals, s, tile);
    if (SPLITS > 1 && threadIdx.x == 256)
        s.parts_in.arrive_expecting((tile.count + SPLITS - 1 - tile.split) / SPLITS * SPLITS * 64 * 4);
    __syncthreads();
    if (SPLITS > 1) s.parts_in.wait(0);
    if (warp < 8) finish(a, s, tile);
}
