// The GEMM of packed weights for many rows: dense, or with TOP_K > 0 grouped by expert. x comes interleaved, and the
// experts' gate and up GEMM leaves its output so.
//
// Blocks are persistent, and draw tiles from a counter, which changes no result. A tile has up to ROWS rows of x, and
// 128 weight rows for each of the WARPGROUPS that multiply. They take the narrowest MMA that holds the tile's rows. One
// more warp finds the next tile's rows, one fetches weights, and two gather rows.
//
// The previous kernel must be the one that makes x, and so has waited for all else. Only x's rows wait for it.

#include "packed.cuh"

constexpr int JOBS = GATED ? 2 : 4, RESIDENT = 2 / WARPGROUPS, WIDTH = 128 * WARPGROUPS,
              COLUMNS = GATED ? WIDTH / 2 : WIDTH;
constexpr int COLUMN_TILES = (OUT_N + COLUMNS - 1) / COLUMNS, STEP_GROUPS = GROUP < 128 ? 128 / GROUP : 1;

struct Arguments {
    TensorMap codes;
    const u8 *x, *scales, *zeros;
    const float *outer_scale;
    const bf16 *bias;
    bf16 *out;
    const int *routes, *tiles;
    int num_rows, row_tiles;
    float limit;
};

struct Job {
    int count; // of rows; 0 when no tile is left
    int expert, column;
    int x_rows[ROWS], out_rows[ROWS]; // past `count`, the last is repeated
};

// A step's scales or zero points, of so many bytes each. The padding spreads the groups over the banks.
template <int BYTES> struct alignas(16) Groups {
    u8 groups[STEP_GROUPS][WIDTH * BYTES + 16];
};

struct Shared {
    u8 x[STAGES][2][ROWS * 128];
    uint4 codes[STAGES][4][WIDTH][PIECES]; // by a thread's row, and by thread
    Groups<SCALE_BYTES> scales[STAGES];
    Groups<1> zeros[HAS_ZEROS ? STAGES : 1];
    Job jobs[JOBS];
    Ring<STAGES> stage_ring;
    Ring<JOBS> job_ring;
};

// The last block to end sets them back to 0. Launches must not overlap.
__device__ u32 tiles_drawn, blocks_ended;

// Unused tiles come last, as pack.cu leaves them. A dense GEMM's last columns may overlap those before them.
INLINE void schedule(const Arguments &a, Shared &s) {
    int lane = threadIdx.x % 32;
    for (int turn = 0, tile = blockIdx.x;; turn++) {
        Barrier &filled = s.job_ring.wait_for_room(turn);
        Job &job = s.jobs[turn % JOBS];
        if (turn) tile = gridDim.x + __shfl_sync(ALL_LANES, lane == 0 ? atomicAdd(&tiles_drawn, 1) : 0, 0);
        int expert = 0, row_tile = tile / COLUMN_TILES, first = ROWS * row_tile, count = 0;
        if (const int *entry = a.tiles + 3 * row_tile; TOP_K && row_tile < a.row_tiles)
            expert = __ldcg(entry), first = __ldcg(entry + 1), count = __ldcg(entry + 2) - first;
        else if (row_tile < a.row_tiles) count = min(ROWS, a.num_rows - first);
        UNROLL
        for (int start = 0; start < ROWS; start += 32) {
            int row = start + lane;
            if (!count || row >= ROWS) break;
            int place = first + min(row, count - 1), route = TOP_K ? __ldcg(a.routes + place) : place;
            job.x_rows[row] = GATED ? route / max(1, TOP_K) : place;
            job.out_rows[row] = GATED ? place : route;
        }
        job.count = count, job.expert = expert, job.column = min(tile % COLUMN_TILES * COLUMNS, OUT_N - COLUMNS);
        filled.arrive_as_warp();
        if (!count) break;
    }
    if (lane == 0 && atomicInc(&blocks_ended, gridDim.x - 1) == gridDim.x - 1) tiles_drawn = 0;
}

#include "jobs.cuh"

// Rows past a tile's last reach only outputs that are not stored. Up to the next multiple of 8 they are zeros, which
// take the tensor cores less power, and power is what limits this kernel.
INLINE void fetch_rows(const Arguments &a, Shared &s) {
    int thread = threadIdx.x % 64;
    const u8 *x = in_registers(a.x + thread % 8 * 16);
    pdl_wait();
    fill_stages(s, u32(STEPS), [&](const Job &job, int count) {
        u32 rows[ROWS / 8];
        UNROLL
        for (int i = 0; i < ROWS / 8; i++) rows[i] = job.x_rows[8 * i + thread / 8];
        return [=, &s](u32 step, u32 stage, Barrier &filled) {
            const u8 *from = in_registers(x + 256 * step);
            u32 to = address(s.x[stage]) + swizzled(thread / 8, thread % 8);
            UNROLL
            for (int i = 0; i < ROWS / 8; i++) {
                if (8 * i >= count) break;
                const u8 *row = from + u64(rows[i]) * (2 * K);
                UNROLL
                for (int half = 0; half < 2; half++)
                    copy_16_or_zeros(to + 1024 * i + half * ROWS * 128, row + 128 * half, 8 * i + thread / 8 < count);
            }
            filled.arrive_after_copies();
        };
    });
}

// `first` is the index of the tile's first row in the step's first group.
template <int BYTES> INLINE void fetch_groups(Groups<BYTES> &to, const u8 *all, u64 first) {
    constexpr int GROUP_PIECES = WIDTH * BYTES / 16;
    UNROLL
    for (int start = 0; start < STEP_GROUPS * GROUP_PIECES; start += 32) {
        u32 piece = start + threadIdx.x % 32, group = piece / GROUP_PIECES, place = piece % GROUP_PIECES * (16 / BYTES);
        u32 row = place / COLUMNS * OUT_N + place % COLUMNS;
        if (group < STEP_GROUPS)
            copy_16(address(to.groups[group] + place * BYTES), all + (first + group * N + row) * BYTES);
    }
}

INLINE void fetch_weights(const Arguments &a, Shared &s) {
    fill_stages(s, u32(STEPS), [&](const Job &job, int) {
        int box = __shfl_sync(ALL_LANES, (job.expert * N + job.column) / 16, 0);
        u64 first = u64(job.expert) * (K / GROUP * N) + job.column;
        return [=, &a, &s](u32 step, u32 stage, Barrier &filled) {
            if (threadIdx.x % 32 == 0) {
                filled.arrive_expecting(sizeof(s.codes[stage]));
                copy_box(address(s.codes[stage]), a.codes, STEP_BYTES * step, box, filled);
            }
            fetch_groups(s.scales[stage], a.scales, first + 128 * step / GROUP * N);
            if (HAS_ZEROS) fetch_groups(s.zeros[stage], a.zeros, first + 128 * step / GROUP * N);
            filled.arrive_after_copies();
        };
    });
}

INLINE Packed read_stage(const Shared &s, u32 stage) {
    Packed packed;
    UNROLL
    for (int i = 0; i < 4 * PIECES; i++)
        packed.codes[i / PIECES][i % PIECES] = s.codes[stage][i / PIECES][threadIdx.x][i % PIECES];
    UNROLL
    for (int i = 0; i < 2 * THREAD_GROUPS; i++) {
        int group = threadIdx.x % 4 * 32 / GROUP + i / 2, half = i % 2;
        int pair = GATED ? half * COLUMNS / 2 + threadIdx.x / 4 : threadIdx.x / 4 * 2 + half;
        packed.scales[i / 2][half] = reinterpret_cast<const ScalePair *>(s.scales[stage].groups[group])[pair];
        if (HAS_ZEROS) packed.zeros[i / 2][half] = reinterpret_cast<const u16 *>(s.zeros[stage].groups[group])[pair];
    }
    return packed;
}

// For few rows, MMAs of one warp each are the faster ones.
template <int SUMS> INLINE void add_narrow_step(float (&sums)[2][SUMS], const Packed &packed, u32 x) {
    int lane = threadIdx.x % 32;
    UNROLL
    for (int eight = 0; eight < 4; eight++) {
        u32 left[2][2][4], right[4];
        unpack(packed, eight, left);
        UNROLL
        for (int tile = 0; tile < SUMS / 4; tile++) {
            load_blocks(right, x + eight / 2 * ROWS * 128 + 1024 * tile + swizzled(lane % 8, eight % 2 * 4 + lane / 8));
            UNROLL
            for (int i = 0; i < 4; i++) {
                auto &four = reinterpret_cast<float (&)[4]>(sums[i % 2][4 * tile]);
                mma_bf16(four, left[i % 2][i / 2], right[i / 2 * 2], right[i / 2 * 2 + 1]);
            }
        }
    }
}

// Unpacks a quarter of the step while the tensor cores have the quarter before. No MMA may still run when the step
// ends, or the compiler would wait for every one.
template <int SUMS> INLINE void add_wide_step(float (&sums)[2][SUMS], const Packed &packed, u32 x) {
    UNROLL
    for (int eight = 0; eight < 4; eight++) {
        u32 left[2][2][4], right = x + eight / 2 * ROWS * 8 + eight % 2 * 4;
        unpack(packed, eight, left);
        UNROLL
        for (int i = 0; i < 4; i++) pin(left[i / 2][i % 2]);
        wgmma_fence();
        UNROLL
        for (int i = 0; i < 4; i++) wgmma_from_registers(sums[i % 2], left[i % 2][i / 2], right + i / 2 * 2);
        wgmma_commit();
        if (eight < 3) wgmma_wait<1>();
    }
    wgmma_wait<0>();
}

template <int SUMS> INLINE void add_steps(float (&sums)[2][SUMS], Shared &s, u32 first) {
    pin(sums[0]), pin(sums[1]);
    _Pragma("unroll 1")
    for (u32 turn = first; turn != first + STEPS; turn++) {
        u32 stage = turn % STAGES;
        s.stage_ring.wait_until_filled(turn);
        if constexpr (SUMS <= 8) add_narrow_step(sums, read_stage(s, stage), address(s.x[stage]));
        else add_wide_step(sums, read_stage(s, stage), operand(s.x) + stage * ROWS * 16);
        s.stage_ring.release(turn);
    }
    pin(sums[0]), pin(sums[1]);
}

template <int MMA_ROWS> INLINE void multiply_tile(const Arguments &a, Shared &s, const Job &job, int count, u32 turn) {
    if constexpr (MMA_ROWS > 8) {
        constexpr int NARROWER = MMA_ROWS - (MMA_ROWS > 64 ? 32 : MMA_ROWS > 16 ? 16 : 8);
        if (count <= NARROWER) return multiply_tile<NARROWER>(a, s, job, count, turn);
    }
    int first = job.column + threadIdx.x / 4 * (GATED ? 2 : 4);
    Epilogue epilogue(a.outer_scale, a.bias, job.expert, first);
    float sums[2][MMA_ROWS / 2] = {};
    add_steps(sums, s, turn);
    UNROLL
    for (int j = 0; j < MMA_ROWS / 4; j++) {
        int i = j / 2 * 4 + j % 2, row = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
        bf16 *out = a.out + i64(job.out_rows[row]) * OUT_N;
        if (row < count)
            epilogue.store<(TOP_K > 0)>({sums[0][i], sums[0][i + 2], sums[1][i], sums[1][i + 2]}, a.limit, out, first);
    }
}

INLINE void multiply(const Arguments &a, Shared &s) {
    for (u32 job_turn = 0;; job_turn++) {
        s.job_ring.wait_until_filled(job_turn);
        const Job &job = s.jobs[job_turn % JOBS];
        int count = __shfl_sync(ALL_LANES, job.count, 0);
        if (!count) return;
        multiply_tile<ROWS>(a, s, job, count, job_turn * STEPS);
        s.job_ring.release(job_turn);
    }
}

extern "C" __global__ __launch_bounds__(WIDTH + 128, RESIDENT) void packed_gemm(const __grid_constant__ Arguments a) {
    constexpr int AT_START = 65536 / RESIDENT / (WIDTH + 128) / 8 * 8, FOR_FETCHING = ROWS > 32 ? 56 : 40;
    Shared &s = shared_memory<Shared, KIBIBYTES>();
    if (threadIdx.x == 0) {
        s.stage_ring.start(1 + 3 * 32, 4 * WARPGROUPS);
        s.job_ring.start(1, 4 * WARPGROUPS + 3);
        publish_shared();
    }
    __syncthreads();
    if (int warp = warp_index() - 4 * WARPGROUPS; warp < 0) {
        take_registers<AT_START + (AT_START - FOR_FETCHING) / WARPGROUPS / 8 * 8>();
        multiply(a, s);
    } else {
        give_up_registers<FOR_FETCHING>();
        if (warp == 0) schedule(a, s);
        else if (warp == 1) fetch_weights(a, s);
        else fetch_rows(a, s);
    }
}
