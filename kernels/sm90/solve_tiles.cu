// The first kernel of KDA's chunks, for heads of 128 channels in bf16 and four taps: qkv [tokens, 3 * HEADS * 128] to
// W, U, Q, K and P [tokens, HEADS, 4 * 128 + 32]. triton/kda_chunks.py has the algebra.
//
// A block takes one head of one tile of 32 tokens. A warp convolves 8 of them with 4 channels in each lane, so every
// input is read about once. A and P are MMAs in TF32. One warp inverts by substitution, in float32, with a column in
// each lane.

#include "instructions.cuh"

constexpr int ALL = 128 * HEADS, SOLVED = 4 * 128 + 32; // W, U, Q, K and P of one token and head
constexpr int WARPS = 4, WARP_TOKENS = 8;
constexpr float LOG2_E = 1.44269504f, QUERY_SCALE = 0.0883883476f;

struct Arguments {
    const bf16 *qkv, *forget, *beta;
    const float *taps, *forget_bias, *forget_rate;
    const bf16 *windows;
    const int *tiles;
    bf16 *solved;
    float *decays;
    int window_stride;
    float lowest, eps;
};

// Rows are padded by 16 bytes, which spreads them over the banks.
struct Shared {
    float faded[2][32][132], restored[32][132]; // beta k e^G and q e^G; k e^-G. G counts from the tile's middle
    bf16 to_solve[32][264];                     // -beta k e^G and beta v, shuffled so that results come 8 in a row
    union {
        float logs[WARPS][128], lower[32][36];
    };
    bf16 inverse[32][40];
};

struct Four {
    float x[4];

    template <class Make> static INLINE Four of(Make make) { return {make(0), make(1), make(2), make(3)}; }
    static INLINE Four read(const float *from) {
        float4 x = *reinterpret_cast<const float4 *>(from);
        return {x.x, x.y, x.z, x.w};
    }
    static INLINE Four widen(uint2 x) {
        return {from_bf16(x.x).x, from_bf16(x.x).y, from_bf16(x.y).x, from_bf16(x.y).y};
    }
    INLINE Four operator*(Four other) const {
        return of([&](int i) { return x[i] * other.x[i]; });
    }
    INLINE Four operator*(float factor) const {
        return of([&](int i) { return x[i] * factor; });
    }
    INLINE Four operator+(Four other) const {
        return of([&](int i) { return x[i] + other.x[i]; });
    }
    INLINE Four exp2() const {
        return of([&](int i) { return power_of_2(x[i]); });
    }
    INLINE uint2 narrow() const { return {to_bf16(x[0], x[1]), to_bf16(x[2], x[3])}; }
    INLINE void write(bf16 *to) const { *reinterpret_cast<uint2 *>(to) = narrow(); }
    INLINE void write(float *to) const { *reinterpret_cast<float4 *>(to) = {x[0], x[1], x[2], x[3]}; }
    INLINE void write_if(bool is_live, bf16 *to) const { // with no branch, so that rows overlap
        asm volatile("{ .reg .pred live; setp.ne.u32 live, %3, 0; @live st.global.v2.u32 [%0], {%1, %2}; }" ::"l"(to),
                     "r"(narrow().x), "r"(narrow().y), "r"(u32(is_live)));
    }
};

INLINE void convolve(Four (&out)[WARP_TOKENS], const uint2 (&inputs)[WARP_TOKENS + 3], const float *taps) {
    Four weights[4];
    UNROLL
    for (int tap = 0; tap < 4; tap++) weights[tap] = Four::read(taps + tap * 3 * ALL) * 0.5f;
    UNROLL
    for (int token = 0; token < WARP_TOKENS; token++) {
        Four half = Four::widen(inputs[token]) * weights[0];
        UNROLL
        for (int tap = 1; tap < 4; tap++) half = half + Four::widen(inputs[token + tap]) * weights[tap];
        out[token] = Four::of([&](int i) { // SiLU
            float tanh;
            asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half.x[i]));
            return half.x[i] * tanh + half.x[i];
        });
    }
}

// Each exchange between lanes halves the tokens that a lane still sums.
INLINE void to_unit_length(Four (&tokens)[WARP_TOKENS], float eps) {
    float squares[WARP_TOKENS];
    UNROLL
    for (int i = 0; i < WARP_TOKENS; i++)
        squares[i] = tokens[i].x[0] * tokens[i].x[0] + tokens[i].x[1] * tokens[i].x[1] +
                     tokens[i].x[2] * tokens[i].x[2] + tokens[i].x[3] * tokens[i].x[3];
    UNROLL
    for (int lanes = WARP_TOKENS / 2; lanes; lanes /= 2) {
        UNROLL
        for (int i = 0; i < lanes; i++) {
            bool is_upper = threadIdx.x & lanes;
            squares[i] = (is_upper ? squares[i + lanes] : squares[i]) +
                         __shfl_xor_sync(ALL_LANES, is_upper ? squares[i] : squares[i + lanes], lanes);
        }
    }
    UNROLL
    for (int lanes = WARP_TOKENS; lanes < 32; lanes *= 2) squares[0] += __shfl_xor_sync(ALL_LANES, squares[0], lanes);
    float factor = rsqrtf(squares[0] + eps);
    UNROLL
    for (int i = 0; i < WARP_TOKENS; i++) tokens[i] = tokens[i] * __shfl_sync(ALL_LANES, factor, i);
}

// Tokens past the tile's last repeat it. Nothing above the diagonal lets them into the others.
INLINE void prepare(const Arguments &a, Shared &s, const int *tile, int head, bf16 *solved) {
    int warp = warp_index(), lane = threadIdx.x % 32, channel = 128 * head + 4 * lane;
    int first = tile[0] + WARP_TOKENS * warp, stop = tile[1], first_token = tile[2];
    const bf16 *qkv = in_registers(a.qkv + channel), *window = in_registers(a.windows + i64(tile[3]) * a.window_stride +
                                                                            i64(3 - first_token) * 3 * ALL + channel);
    uint2 forget[WARP_TOKENS], inputs[3][WARP_TOKENS + 3];
    UNROLL
    for (int i = 0; i < WARP_TOKENS; i++)
        forget[i] = __ldg(reinterpret_cast<const uint2 *>(a.forget + i64(min(first + i, stop - 1)) * ALL + channel));
    UNROLL
    for (int i = 0; i < WARP_TOKENS + 3; i++) {
        int token = min(first + i - 3, stop - 1);
        const bf16 *from = (i >= 3 || token >= first_token ? qkv : window) + i64(token) * (3 * ALL);
        UNROLL
        for (int part = 0; part < 3; part++)
            inputs[part][i] = __ldg(reinterpret_cast<const uint2 *>(from + part * ALL));
    }
    float beta = from_bf16(a.beta[min(first + lane % WARP_TOKENS, stop - 1) * HEADS + head]).x,
          rate = a.forget_rate[head] * -LOG2_E;

    Four logs[WARP_TOKENS], sum = {}, bias = Four::read(a.forget_bias + channel) * rate; // to base 2
    UNROLL
    for (int i = 0; i < WARP_TOKENS; i++) {
        Four odds = (Four::widen(forget[i]) * rate + bias).exp2();
        logs[i] = sum = sum + Four::of([&](int c) { return reciprocal(1 + odds.x[c]); }) *
                                  (first + i < stop ? a.lowest * LOG2_E : 0);
    }
    sum.write(&s.logs[warp][4 * lane]);

    Four x[WARP_TOKENS], fading[WARP_TOKENS];
    auto to_solve = [&](int i, int part, Four values) {
        u32 *to = reinterpret_cast<u32 *>(
            &s.to_solve[WARP_TOKENS * warp + i][128 * part + lane / 8 * 32 + lane % 2 * 16 + lane % 8 / 2 * 2]);
        to[0] = values.narrow().x, to[4] = values.narrow().y;
    };
    convolve(x, inputs[2], a.taps + 2 * ALL + channel);
    UNROLL
    for (int i = 0; i < WARP_TOKENS; i++) to_solve(i, 1, x[i] * __shfl_sync(ALL_LANES, beta, i));
    __syncthreads();

    Four upper = {}, lower = {}, from_middle = {};
    UNROLL
    for (int other = 0; other < WARPS; other++) {
        Four part = Four::read(&s.logs[other][4 * lane]);
        if (other < WARPS / 2) upper = upper + part, from_middle = from_middle + part * (other >= warp ? -1 : 0);
        else lower = lower + part, from_middle = from_middle + part * (other < warp ? 1 : 0);
    }
    if (warp == 0) (upper + lower).exp2().write(a.decays + i64(blockIdx.x) * 128 + 4 * lane);
    Four to_middle = upper.exp2(), to_last = lower.exp2();

    solved += WARP_TOKENS * warp * HEADS * SOLVED + 4 * lane;
    convolve(x, inputs[1], a.taps + ALL + channel), to_unit_length(x, a.eps);
    UNROLL
    for (int i = 0; i < WARP_TOKENS; i++) {
        Four log = logs[i] + from_middle, restored = x[i] * (log * -1).exp2();
        fading[i] = log.exp2();
        Four faded = x[i] * fading[i] * __shfl_sync(ALL_LANES, beta, i);
        faded.write(&s.faded[0][WARP_TOKENS * warp + i][4 * lane]),
            restored.write(&s.restored[WARP_TOKENS * warp + i][4 * lane]);
        to_solve(i, 0, faded * (to_middle * -1));
        (restored * to_last).write_if(first + i < stop, solved + i * HEADS * SOLVED + 3 * 128);
    }
    convolve(x, inputs[0], a.taps + channel), to_unit_length(x, a.eps);
    UNROLL
    for (int i = 0; i < WARP_TOKENS; i++) {
        Four faded = x[i] * fading[i];
        faded.write(&s.faded[1][WARP_TOKENS * warp + i][4 * lane]);
        (faded * (to_middle * QUERY_SCALE)).write_if(first + i < stop, solved + i * HEADS * SOLVED + 2 * 128);
    }
}

// Two warps take 16 rows of A each, and two of P. Above the diagonal the sums may overflow.
INLINE void relate(Shared &s, bf16 *solved, int count) {
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    float sums[4][4] = {};
    UNROLL
    for (int k = 0; k < 128; k += 8) {
        u32 left[4], right[4];
        load_blocks(left, address(&s.faded[warp / 2][warp % 2 * 16 + lane % 16][k + lane / 16 * 4]));
        UNROLL
        for (int j = 0; j < 4; j += 2) {
            if (j && warp % 2 == 0) break;
            load_blocks(right, address(&s.restored[8 * j + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 4]));
            mma_tf32(sums[j], left, right[0], right[1]), mma_tf32(sums[j + 1], left, right[2], right[3]);
        }
    }
    UNROLL
    for (int j = 0; j < 4; j++) {
        UNROLL
        for (int h = 0; h < 2; h++) {
            int row = warp % 2 * 16 + lane / 4 + 8 * h, column = 8 * j + lane % 4 * 2;
            float2 pair = {column <= row ? sums[j][2 * h] : 0, column < row ? sums[j][2 * h + 1] : 0};
            if (warp < 2) *reinterpret_cast<float2 *>(&s.lower[row][column]) = pair;
            else if (row < count)
                *reinterpret_cast<u32 *>(solved + row * HEADS * SOLVED + 4 * 128 + column) =
                    to_bf16(pair.x * QUERY_SCALE, pair.y * QUERY_SCALE);
        }
    }
}

INLINE void invert(Shared &s) {
    float column[32];
    UNROLL
    for (int row = 0; row < 32; row++) {
        column[row] = row == threadIdx.x % 32;
        UNROLL
        for (int earlier = 0; earlier < row; earlier++) column[row] -= s.lower[row][earlier] * column[earlier];
    }
    UNROLL
    for (int row = 0; row < 32; row++) s.inverse[row][threadIdx.x % 32] = to_bf16(column[row], 0);
}

// W and U, 64 columns in each warp.
INLINE void solve(Shared &s, bf16 *solved, int count) {
    int lane = threadIdx.x % 32;
    UNROLL
    for (int top = 0; top < 32; top += 16) {
        UNROLL
        for (int part = 0; part < 2; part++) {
            int column = threadIdx.x / 32 * 64 + 32 * part;
            float sums[4][4] = {};
            UNROLL
            for (int k = 0; k <= top; k += 16) {
                UNROLL
                for (int j = 0; j < 4; j += 2) {
                    u32 left[4], right[4];
                    load_blocks(left, address(&s.inverse[top + lane % 16][k + lane / 16 * 8]));
                    load_blocks_transposed(right, address(&s.to_solve[k + lane % 16][column + 8 * j + lane / 16 * 8]));
                    mma_bf16(sums[j], left, right[0], right[1]), mma_bf16(sums[j + 1], left, right[2], right[3]);
                }
            }
            UNROLL
            for (int h = 0; h < 2; h++) {
                auto pair = [&](int j) { return to_bf16(sums[j][2 * h], sums[j][2 * h + 1]); };
                if (int row = top + lane / 4 + 8 * h; row < count)
                    *reinterpret_cast<uint4 *>(solved + row * HEADS * SOLVED + column +
                                               lane % 4 * 8) = {pair(0), pair(1), pair(2), pair(3)};
            }
        }
    }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 3) void solve_tiles(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared, 75>();
    const int *tile = a.tiles + blockIdx.x / HEADS * 4;
    int head = blockIdx.x % HEADS, count = tile[1] - tile[0];
    bf16 *solved = a.solved + (i64(tile[0]) * HEADS + head) * SOLVED;
    prepare(a, s, tile, head, solved);
    __syncthreads();
    relate(s, solved, count);
    __syncthreads();
    if (threadIdx.x / 32 == blockIdx.x % 4) invert(s);
    __syncthreads();
    solve(s, solved, count);
}
