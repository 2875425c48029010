// out [rows, n] = x [rows, k] times weight [n, k] transposed: dense, or with TOP_K > 0 grouped by expert. A row is a
// token, or for experts a route.
//
// Blocks are persistent, and work through tiles of 128 rows by two halves of 128 weight rows. When GATED, the halves
// are gate and up. One warp finds the next tile's rows, one issues the TMA copies, and two gather rows that are
// scattered. Two warpgroups multiply 64 rows each: one applies block scales while the other has the tensor cores.
// With few rows a tile has only one of the HALVES, so that there are enough tiles.
// Experts' tiles differ in cost, so blocks draw them from a counter, which changes no result.
//
// TMA shuffles each 32 weight rows, so that a thread ends up with 8 neighbouring columns to store at once.

#include "instructions.cuh"

constexpr int STAGES = HALVES == 2 ? 4 : 6, JOBS = GATED ? 2 : 4;
constexpr bool GATHERS = TOP_K && GATED; // all other GEMMs have their rows in order

struct Arguments {
    TensorMap weight, x_boxes; // the second is not used if the GEMM GATHERS
    const u8 *x;
    const float *x_scale, *weight_scale;
    const bf16 *bias;
    u8 *out;
    float *out_scale;
    const int *routes, *tiles;
    int num_rows, row_tiles, n, steps; // a step is 128 bytes of k
    float limit;
};

struct Job {
    int count;                      // of rows; 0 when no tile is left
    int column, weight_rows[2];     // the first of the output, and of each half among all experts' rows
    int x_rows[128], out_rows[128]; // past `count`, the last is repeated
};

struct Shared {
    u8 x[STAGES][128 * 128], weights[STAGES][HALVES][128 * 128];
    float x_scales[STAGES][128], weight_scales[STAGES][2];
    Job jobs[JOBS];
    Ring<STAGES> stage_ring;
    Ring<JOBS> job_ring;
};

// Each block draws once for every tile that it takes, so a launch leaves this at 0 again. Launches must not overlap.
__device__ u32 tiles_drawn;

INLINE void schedule(const Arguments &a, Shared &s) {
    int lane = threadIdx.x % 32, column_tiles = (a.n / 128 + HALVES - 1) / HALVES,
        all_tiles = a.row_tiles * column_tiles;
    auto after = [&](int tile) -> int {
        if (!TOP_K) return tile + gridDim.x;
        return gridDim.x + __shfl_sync(ALL_LANES, lane == 0 ? atomicInc(&tiles_drawn, all_tiles - 1) : 0, 0);
    };
    for (int turn = 0, tile = blockIdx.x;; turn++) {
        Barrier &filled = s.job_ring.wait_for_room(turn);
        Job &job = s.jobs[turn % JOBS];
        int expert = 0, first, count = 0;
        for (tile = turn ? after(tile) : tile; tile < all_tiles; tile = after(tile)) {
            const int *entry = a.tiles + tile / column_tiles * 3;
            if (TOP_K) expert = entry[0], first = entry[1], count = entry[2] - first;
            else first = tile / column_tiles * 128, count = min(128, a.num_rows - first);
            if (count) break;
        }
        UNROLL
        for (int row = lane; row < 128; row += 32) {
            if (!count) break;
            int place = first + min(row, count - 1), route = TOP_K ? a.routes[place] : place;
            job.x_rows[row] = GATED ? route / max(1, TOP_K) : place;
            job.out_rows[row] = GATED ? place : route;
        }
        job.count = count, job.column = tile % column_tiles * (GATED ? 128 : 128 * HALVES);
        job.weight_rows[0] = expert * a.n + job.column;
        job.weight_rows[1] = expert * a.n + (GATED ? job.column + a.n / 2 : min(job.column + 128, a.n - 128));
        filled.arrive_as_warp();
        if (!count) return;
    }
}

#include "jobs.cuh"

// Rows past a tile's last repeat it, or keep whatever the stage held. They reach only outputs that are not stored.
INLINE void fetch_rows(const Arguments &a, Shared &s) {
    int thread = threadIdx.x % 64;
    const u8 *x = in_registers(a.x + thread % 8 * 16);
    fill_stages(s, a.steps, [&](const Job &job, int count) {
        u32 firsts[16];
        UNROLL
        for (int i = 0; i < 16; i++) firsts[i] = job.x_rows[8 * i + thread / 8] * a.steps;
        return [=, &s](int step, int stage, Barrier &filled) {
            const u8 *from = in_registers(x + 128 * step);
            u32 to = address(s.x[stage]) + swizzled(thread / 8, thread % 8);
            UNROLL
            for (int i = 0; i < 16; i++) {
                if (i % 4 == 0 && 8 * i >= count) break;
                copy_16(to + 1024 * i, from + u64(firsts[i]) * 128);
            }
            filled.arrive_after_copies();
        };
    });
}

INLINE void fetch_weights_and_scales(const Arguments &a, Shared &s) {
    int lane = threadIdx.x % 32;
    fill_stages(s, a.steps, [&](const Job &job, int) {
        const float *x_scales[4],
            *weight_scales = in_registers(a.weight_scale + job.weight_rows[lane % 2] / 128 * a.steps);
        UNROLL
        for (int i = 0; i < 4; i++) x_scales[i] = in_registers(a.x_scale + job.x_rows[32 * i + lane] * a.steps);
        int boxes[3] = {job.weight_rows[0] / 32, job.weight_rows[1] / 32, job.x_rows[0]};
        UNROLL
        for (int i = 0; i < 3; i++) boxes[i] = __shfl_sync(ALL_LANES, boxes[i], 0);
        return [=, &a, &s](int step, int stage, Barrier &filled) {
            if (lane == 0) {
                filled.arrive_expecting((HALVES + !GATHERS) * 128 * 128);
                UNROLL
                for (int half = 0; half < HALVES; half++)
                    copy_box(address(s.weights[stage][half]), a.weight, 128 * step, boxes[half], filled);
                if (!GATHERS) copy_box(address(s.x[stage]), a.x_boxes, 128 * step, boxes[2], filled);
            }
            if (FORMAT == BY_BLOCK) {
                UNROLL
                for (int i = 0; i < 4; i++) copy_4(address(&s.x_scales[stage][32 * i + lane]), x_scales[i] + step);
                if (lane < 2) copy_4(address(&s.weight_scales[stage][lane]), weight_scales + step);
                filled.arrive_after_copies();
            }
        };
    });
}

INLINE u32 x_of(Shared &s, u32 turn, int warp) { return operand(s.x) + warp / 4 * 512 + turn % STAGES * 1024; }
INLINE u32 weights_of(Shared &s, u32 turn, int half) {
    return operand(s.weights) + (turn % STAGES * HALVES + half) * 1024;
}

INLINE void add_scaled_steps(float (&totals)[2][64], Shared &s, u32 turn, u32 stop, int warp) {
    int lane = threadIdx.x % 32, line = 16 * warp + lane / 4;
    for (; turn != stop; turn++) {
        int stage = turn % STAGES;
        s.stage_ring.wait_until_filled(turn);
        float scales[4];
        UNROLL
        for (int half = 0; half < HALVES; half++) {
            float part[64];
            wgmma_fence();
            UNROLL
            for (int k = 0; k < 4; k++)
                wgmma_fp8(part, x_of(s, turn, warp) + 2 * k, weights_of(s, turn, half) + 2 * k, k);
            wgmma_commit();
            if (!half) { // all four now, or the compiler would wait for them amid the second half's MMAs
                UNROLL
                for (int i = 0; i < 4; i++)
                    scales[i] = s.weight_scales[stage][i / 2] * s.x_scales[stage][line + i % 2 * 8];
                pin(scales);
            }
            wgmma_wait<0>();
            pin(part);
            if (half == HALVES - 1) s.stage_ring.release(turn);
            UNROLL
            for (int i = 0; i < 64; i++) totals[half][i] += part[i] * scales[2 * half + i / 2 % 2];
            pin(totals[half]);
        }
    }
}

INLINE void add_steps(float (&totals)[2][64], Shared &s, u32 first, u32 stop, int warp) {
    pin(totals[0]), pin(totals[1]);
    for (u32 turn = first; turn != stop; turn++) {
        s.stage_ring.wait_until_filled(turn);
        u32 x = x_of(s, turn, warp);
        wgmma_fence();
        UNROLL
        for (int k = 0; k < 4; k++) {
            UNROLL
            for (int half = 0; half < HALVES; half++) {
                u32 weights = weights_of(s, turn, half);
                if (FORMAT == PLAIN) wgmma_bf16<false>(totals[half], x + 2 * k, weights + 2 * k, true);
                else wgmma_fp8(totals[half], x + 2 * k, weights + 2 * k, true);
            }
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (turn != first) s.stage_ring.release(turn - 1);
    }
    wgmma_wait<0>();
    pin(totals[0]), pin(totals[1]);
    s.stage_ring.release(stop - 1);
}

// A thread's pair `pair` of row `h` has the columns `column_of(pair)` and the next.
INLINE int column_of(int pair) { return pair / 4 * 32 + threadIdx.x % 4 * 8 + pair % 4 * 2; }
INLINE u32 bf16_pair(const float (&sums)[64], int h, int pair) {
    return to_bf16(sums[4 * pair + 2 * h], sums[4 * pair + 2 * h + 1]);
}

INLINE void store_row(const float (&sums)[64], int h, u8 *to) {
    UNROLL
    for (int pair = 0; pair < 16; pair += 4)
        *reinterpret_cast<uint4 *>(to + 2 * column_of(pair)) = {bf16_pair(sums, h, pair), bf16_pair(sums, h, pair + 1),
                                                                bf16_pair(sums, h, pair + 2),
                                                                bf16_pair(sums, h, pair + 3)};
}

// As `quantise` would, from the row in bf16.
INLINE void store_row_quantised(const float (&sums)[64], int h, bool is_live, u8 *to, float *scale_to) {
    float2 pairs[16];
    float peak = 0;
    UNROLL
    for (int pair = 0; pair < 16; pair++) peak = max_magnitude(peak, pairs[pair] = from_bf16(bf16_pair(sums, h, pair)));
    float scale = fp8_scale<4>(peak);
    if (!is_live) return;
    float factor = reciprocal(*scale_to = scale);
    UNROLL
    for (int pair = 0; pair < 16; pair += 4)
        *reinterpret_cast<uint2 *>(to + column_of(pair)) = {to_fp8(pairs[pair], pairs[pair + 1], factor),
                                                            to_fp8(pairs[pair + 2], pairs[pair + 3], factor)};
}

INLINE void finish(float (&totals)[2][64], const Arguments &a, const Job &job, int line) {
    if (FORMAT == BY_CHANNEL) {
        float x_scales[2];
        UNROLL
        for (int h = 0; h < 2; h++) x_scales[h] = a.x_scale[job.x_rows[line + 8 * h]];
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int pair = 0; pair < 16; pair++) {
                float2 scale =
                    __ldg(reinterpret_cast<const float2 *>(a.weight_scale + job.weight_rows[half] + column_of(pair)));
                UNROLL
                for (int i = 0; i < 4; i++) totals[half][4 * pair + i] *= x_scales[i / 2] * (i % 2 ? scale.y : scale.x);
            }
        }
    }
    if (BIASED) {
        UNROLL
        for (int half = 0; half < 2; half++) {
            UNROLL
            for (int pair = 0; pair < 16; pair++) {
                float2 bias =
                    from_bf16(__ldg(reinterpret_cast<const u32 *>(a.bias + job.weight_rows[half] + column_of(pair))));
                UNROLL
                for (int i = 0; i < 4; i++) totals[half][4 * pair + i] += i % 2 ? bias.y : bias.x;
            }
        }
    }
    if (GATED) {
        UNROLL
        for (int i = 0; i < 64; i++) totals[0][i] = swiglu(totals[0][i], totals[1][i], a.limit);
    }
    UNROLL
    for (int h = 0; h < 2; h++) {
        bool is_live = line + 8 * h < job.count;
        i64 place = i64(job.out_rows[line + 8 * h]) * (GATED ? a.n / 2 : a.n) + job.column;
        if (QUANTISES) store_row_quantised(totals[0], h, is_live, a.out + place, a.out_scale + place / 128);
        else if (is_live) store_row(totals[0], h, a.out + 2 * place);
        if (!GATED && HALVES == 2 && is_live && job.column + 128 < a.n)
            store_row(totals[1], h, a.out + 2 * place + 256);
    }
}

INLINE void multiply(const Arguments &a, Shared &s, int warp) {
    for (u32 job_turn = 0, turn = 0;; job_turn++, turn += a.steps) {
        s.job_ring.wait_until_filled(job_turn);
        const Job &job = s.jobs[job_turn % JOBS];
        int count = __shfl_sync(ALL_LANES, job.count, 0);
        if (!count) return;
        if (warp / 4 * 64 < count) {
            float totals[2][64] = {};
            if (FORMAT == BY_BLOCK) add_scaled_steps(totals, s, turn, turn + a.steps, warp);
            else add_steps(totals, s, turn, turn + a.steps, warp);
            finish(totals, a, job, 16 * warp + threadIdx.x % 32 / 4);
        } else {
            for (u32 idle = turn; idle != turn + a.steps; idle++)
                s.stage_ring.wait_until_filled(idle), s.stage_ring.release(idle);
        }
        s.job_ring.release(job_turn);
    }
}

extern "C" __global__ __launch_bounds__(384, 1) void gemm(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared>();
    if (threadIdx.x == 0) {
        s.stage_ring.start(1 + 32 * (FORMAT == BY_BLOCK) + 64 * GATHERS, 8);
        s.job_ring.start(1, 8 + 1 + 2 * GATHERS);
        publish_shared();
    }
    __syncthreads();
    pdl_wait();
    if (int warp = warp_index(); warp < 8) {
        take_registers<224>();
        multiply(a, s, warp);
    } else {
        give_up_registers<56>();
        if (warp == 8) schedule(a, s);
        else if (warp == 9) fetch_weights_and_scales(a, s);
        else if (GATHERS) fetch_rows(a, s);
    }
}
