// The experts' down GEMM for few tokens: skinny_gemm.cu's bf16 output [routes, k] to [routes, n], in route order.
//
// If IS_SORTED, the routes have been sorted by expert and cut into tiles, and the input is in that order.
//
// A block quantises its rows itself, and keeps them through TILES tiles. So no kernel lies between the two GEMMs, and
// this one fetches weights while the first still runs. Four warps multiply, and one issues the TMA copies.

#include "skinny.cuh"

constexpr int ROUNDS = STEPS / STAGE_STEPS, FACTORS = FORMAT == BY_BLOCK ? STEPS : 64;

struct Arguments {
    TensorMap weight;
    const uint4 *x;
    const float *weight_scale;
    bf16 *out;
    const int *expert_ids, *routes, *tiles; // the first, or if IS_SORTED the others
    int num_routes, n;
};

struct Shared {
    u8 weights[STAGES][STAGE_STEPS][64 * 128], x[STEPS][ROWS * 128];
    float x_scales[STEPS][ROWS], weight_scales[TILES][FACTORS];
    int routes[ROWS];
    Ring<STAGES> ring;
};

// Eight threads share a row. As `quantise` would, if the weights are FP8.
INLINE void fetch_rows(const Arguments &a, Shared &s, int first_place, int count) {
    constexpr int LOADS = FORMAT == PLAIN ? 1 : 2;
    int row = threadIdx.x / 8, piece = threadIdx.x % 8;
    if (row / 4 * 4 >= count) return;
    int place = IS_SORTED ? first_place + min(row, count - 1) : s.routes[min(row, count - 1)];
    const uint4 *x = a.x + (place * STEPS * 8 + piece) * LOADS;
    uint4 loaded[STEPS][LOADS];
    UNROLL
    for (int i = 0; i < STEPS * LOADS; i++)
        loaded[i / LOADS][i % LOADS] = __ldcg(x + i / LOADS * 8 * LOADS + i % LOADS);
    auto pair = [&](int step, int i) { return from_bf16(word(loaded[step][i / 4 % LOADS], i % 4)); };
    auto scale_of = [&](int first, int stop) {
        float peak = 0;
        UNROLL
        for (int i = 8 * first; i < 8 * stop; i++) peak = max_magnitude(peak, pair(i / 8, i % 8));
        return fp8_scale<8>(peak);
    };
    float scale = FORMAT == BY_CHANNEL ? scale_of(0, STEPS) : 1;
    UNROLL
    for (int step = 0; step < STEPS; step++) {
        if (FORMAT == BY_BLOCK) scale = scale_of(step, step + 1);
        s.x_scales[step][row] = scale;
        auto four = [&](int i) { return to_fp8(pair(step, 2 * i), pair(step, 2 * i + 1), reciprocal(scale)); };
        *reinterpret_cast<uint4 *>(s.x[step] + swizzled(row, piece)) =
            FORMAT == PLAIN ? loaded[step][0] : uint4{four(0), four(1), four(2), four(3)};
    }
    publish_shared();
}

INLINE void multiply(const Arguments &a, Shared &s, int count) {
    int offset = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    _Pragma("unroll 1")
    for (u32 tile = 0, turn = 0; tile < TILES; tile++) {
        float totals[SUMS] = {};
        for (int step = 0; step < STEPS; step += STAGE_STEPS, turn++) {
            s.ring.wait_until_filled(turn);
            add_stage(totals, operand(s.weights[turn % STAGES]), operand(s.x[step]),
                      [&](int j, int i) { return s.x_scales[step + j][row_of(i)] * s.weight_scales[tile][step + j]; });
            s.ring.release(turn);
        }
        // Neighbouring rows of the weight lie four lanes apart. Those swap a sum, and each then has a pair of one
        // route.
        UNROLL
        for (int i = 0; i < SUMS; i += 2) {
            if (i / 4 * 8 >= count) break;
            int column = offset + i / 2 % 2 * 8, is_odd = offset % 2, row = row_of(i) + is_odd;
            float y[2] = {totals[i], totals[i + 1]};
            UNROLL
            for (int e = 0; FORMAT == BY_CHANNEL && e < 2; e++)
                y[e] *= s.x_scales[0][row_of(i + e)] * s.weight_scales[tile][column];
            float got = __shfl_xor_sync(ALL_LANES, is_odd ? y[0] : y[1], 4);
            if (row < count)
                *reinterpret_cast<u32 *>(a.out + s.routes[row] * a.n + 64 * (TILES * blockIdx.x + tile) + column -
                                         is_odd) = is_odd ? to_bf16(got, y[1]) : to_bf16(y[0], got);
        }
    }
}

extern "C" __global__ __launch_bounds__(160, 2) void skinny_down(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared, KIBIBYTES>();
    if (threadIdx.x == 0) s.ring.start(1, 4), publish_shared();
    __syncthreads();
    // The first GEMM has waited for the routes.
    int2 work;
    int first_place = 0;
    if (IS_SORTED) {
        const int *tile = a.tiles + 3 * blockIdx.y;
        first_place = __ldcg(tile + 1), work = {__ldcg(tile), __ldcg(tile + 2) - first_place};
        if (threadIdx.x < work.y) s.routes[threadIdx.x] = __ldcg(a.routes + first_place + threadIdx.x);
    } else {
        work = take_routes(a.expert_ids, a.num_routes, s.routes);
    }
    int first_row = work.x * a.n + 64 * TILES * blockIdx.x;
    if (!work.y) return;
    if (threadIdx.x == 128) {
        for (u32 turn = 0; turn < TILES * ROUNDS; turn++)
            fetch_stage(s.weights[turn % STAGES], a.weight, turn % ROUNDS * STAGE_STEPS,
                        first_row / 16 + turn / ROUNDS * 4, s.ring.wait_for_room(turn), [] {});
    }
    if (warp_index() == 4) return;
    for (int i = threadIdx.x; FORMAT != PLAIN && i < TILES * FACTORS; i += 128) {
        int row = first_row + i / FACTORS * 64, factor = i % FACTORS;
        s.weight_scales[i / FACTORS][factor] = a.weight_scale[(FORMAT == BY_BLOCK ? row / 128 * STEPS : row) + factor];
    }
    pdl_wait();
    fetch_rows(a, s, first_place, work.y);
    sync_warpgroup();
    multiply(a, s, work.y);
}
