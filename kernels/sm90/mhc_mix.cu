// mHC for many tokens: updates the residual streams [tokens, 4, HIDDEN], and makes the next sublayer's normed input
// [tokens, HIDDEN]. It reads the streams once, where triton/mhc.py reads them twice, and leaves the mixing matrices for
// that file to balance.
//
// A persistent cluster of BLOCKS blocks takes eight tokens at a time. A block has 1,024 columns of each stream, and
// keeps their part of the projection in shared memory. A warp has 128 of those columns, and four lanes share a token,
// which is the layout of an MMA's right operand. The tokens wait in registers while the blocks exchange their parts,
// first of the logits and then of the norm. Meanwhile the next tokens are being loaded.

#include "instructions.cuh"

constexpr int HIDDEN = 1024 * BLOCKS, LOGITS = 24, SQUARES = LOGITS, SUMS = LOGITS + 1;

struct Arguments {
    uint4 *streams;
    const uint4 *update;
    const float4 *gates;
    const uint4 *projection;
    const float *scale, *base;
    float *logits; // [tokens, 32], as `parts` of one span
    const uint4 *weight;
    uint4 *normed;
    uint2 *values;
    float *value_scales;
    int num_tokens;
    float gate_eps, eps;
};

struct Shared {
    uint4 projection[8][4][4][3][32]; // by warp, stream, piece, eight logits, lane
    uint4 weight[128];
    float by_warp[8][SUMS][8], by_block[BLOCKS][SUMS][8], norm_parts[8 * BLOCKS][8]; // the last index is the token
    Barrier logits_in, norm_in;
};

// A piece is 8 neighbouring columns. A thread has four, 32 columns apart.
using Pieces = uint4[4];

struct Inputs {
    Pieces streams[4], update;
    float4 gates[5]; // what each stream gets of the update, and then of each stream
};

INLINE int first_piece() { return blockIdx.x % BLOCKS * 128 + threadIdx.x / 32 * 16 + threadIdx.x % 4; }

// With so much shared memory, L1 has room for few loads in flight. So they must find their tokens in L2.
INLINE void prefetch_tokens(const Arguments &a, int first) {
    i64 token = first + threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    const uint4 *from = lane < 4 ? a.streams + (4 * token + lane) * (HIDDEN / 8) : a.update + token * (HIDDEN / 8);
    if (token < a.num_tokens && lane < 4 + UPDATES) prefetch(from + blockIdx.x % BLOCKS * 128, 2048);
}

INLINE void load_piece(Inputs &to, const Arguments &a, i64 token, int piece) {
    UNROLL
    for (int stream = 0; stream < 4; stream++)
        to.streams[stream][piece] =
            load_once(a.streams + (4 * token + stream) * (HIDDEN / 8) + first_piece() + 4 * piece);
    if (UPDATES) to.update[piece] = load_once(a.update + token * (HIDDEN / 8) + first_piece() + 4 * piece);
    UNROLL
    for (int i = 0; i < 5 * (UPDATES && piece == 3); i++) to.gates[i] = a.gates[5 * token + i];
}

INLINE float2 weighted(float2 total, float weight, u32 pair) {
    return {total.x + weight * from_bf16(pair).x, total.y + weight * from_bf16(pair).y};
}

INLINE void update(Pieces (&streams)[4], Inputs &in, int piece) {
    UNROLL
    for (int i = 4 * piece; i < 4 * piece + 4; i++) {
        UNROLL
        for (int target = 0; target < 4; target++) {
            u32 pair = word(in.streams[target][i / 4], i % 4);
            if (UPDATES) {
                float2 total = weighted({}, word(in.gates[0], target), word(in.update[i / 4], i % 4));
                UNROLL
                for (int from = 0; from < 4; from++)
                    total = weighted(total, word(in.gates[1 + from], target), word(in.streams[from][i / 4], i % 4));
                pair = to_bf16(total.x, total.y);
            }
            word(streams[target][i / 4], i % 4) = pair;
        }
    }
}

INLINE float sum_of_squares(Pieces &pieces) {
    float2 total = {};
    UNROLL
    for (int i = 0; i < 16; i++) {
        float2 pair = from_bf16(word(pieces[i / 4], i % 4));
        total = {total.x + pair.x * pair.x, total.y + pair.y * pair.y};
    }
    return total.x + total.y;
}

// In the MMA's left operand, the tokens themselves come after the projection's 24 rows. So the sums of squares are the
// diagonal of its last eight rows of results.
INLINE void add_logits(float (&sums)[2][4], const uint4 (&weights)[3][32], uint4 x) {
    int lane = threadIdx.x % 32;
    uint4 low = weights[0][lane], middle = weights[1][lane], high = weights[2][lane];
    mma_bf16(sums[0], {low.x, middle.x, low.y, middle.y}, x.x, x.y);
    mma_bf16(sums[1], {high.x, x.x, high.y, x.y}, x.x, x.y);
    mma_bf16(sums[0], {low.z, middle.z, low.w, middle.w}, x.z, x.w);
    mma_bf16(sums[1], {high.z, x.z, high.w, x.w}, x.z, x.w);
}

// Leaves this block's part of the logits, and of the squares, in every block.
INLINE void share_logits(Shared &s, const float (&sums)[2][4]) {
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    UNROLL
    for (int i = 0; i < 6; i++) s.by_warp[warp][i / 2 * 8 + lane / 4][lane % 4 * 2 + i % 2] = sums[i / 4][i % 4];
    if (lane % 4 == lane / 8) s.by_warp[warp][SQUARES][lane / 4] = lane / 4 % 2 ? sums[1][3] : sums[1][2];
    __syncthreads();
    if (threadIdx.x >= 8 * SUMS) return;
    float total = 0;
    UNROLL
    for (int from_warp = 0; from_warp < 8; from_warp++) total += s.by_warp[from_warp][threadIdx.x / 8][threadIdx.x % 8];
    UNROLL
    for (int block = 0; block < BLOCKS; block++)
        send(block, s.by_block[blockIdx.x % BLOCKS][threadIdx.x / 8][threadIdx.x % 8], total, s.logits_in);
}

INLINE float whole_sum(const Shared &s, int which, int token) {
    float total = 0;
    UNROLL
    for (int block = 0; block < BLOCKS; block++) total += s.by_block[block][which][token];
    return total;
}

// Each of a token's four lanes works out one gate.
INLINE void read_streams(Pieces &x, const Arguments &a, Shared &s, Pieces (&streams)[4], float scale, float base) {
    int lane = threadIdx.x % 32;
    float inverse = rsqrtf(whole_sum(s, SQUARES, lane / 4) / (4 * HIDDEN) + a.eps), gates[4];
    float lane_gate = sigmoid(whole_sum(s, lane % 4, lane / 4) * inverse * scale + base) + a.gate_eps;
    UNROLL
    for (int stream = 0; stream < 4; stream++) gates[stream] = __shfl_sync(ALL_LANES, lane_gate, stream, 4);
    UNROLL
    for (int i = 0; i < 16; i++) {
        float2 total = {};
        UNROLL
        for (int stream = 0; stream < 4; stream++)
            total = weighted(total, gates[stream], word(streams[stream][i / 4], i % 4));
        word(x[i / 4], i % 4) = to_bf16(total.x, total.y);
    }
    float squares = sum_of_four_lanes(sum_of_squares(x));
    for (int block = lane % 4; block < BLOCKS; block += 4)
        send(block, s.norm_parts[blockIdx.x % BLOCKS * 8 + threadIdx.x / 32][lane / 4], squares, s.norm_in);
}

INLINE void store_normed(Pieces &x, const Arguments &a, Shared &s, i64 token) {
    float squares = 0, peak = 0;
    UNROLL
    for (int part = 0; part < 8 * BLOCKS; part += 4)
        squares += s.norm_parts[part + threadIdx.x % 4][threadIdx.x % 32 / 4];
    float inverse = rsqrtf(sum_of_four_lanes(squares) / HIDDEN + a.eps);
    UNROLL
    for (int piece = 0; piece < 4; piece++) {
        uint4 weights = s.weight[first_piece() % 128 + 4 * piece];
        UNROLL
        for (int i = 0; i < 4; i++) {
            float2 pair = from_bf16(word(x[piece], i)), weight = from_bf16(word(weights, i));
            word(x[piece], i) = to_bf16(pair.x * inverse * weight.x, pair.y * inverse * weight.y);
            peak = max_magnitude(peak, from_bf16(word(x[piece], i)));
        }
    }
    float scale = fp8_scale<4>(peak), factor = reciprocal(scale);
    if (token >= a.num_tokens) return;
    i64 first = token * (HIDDEN / 8) + first_piece();
    UNROLL
    for (int piece = 0; piece < 4; piece++) {
        uint4 y = a.normed[first + 4 * piece] = x[piece];
        if (QUANTISES)
            a.values[first + 4 * piece] = {to_fp8(from_bf16(y.x), from_bf16(y.y), factor),
                                           to_fp8(from_bf16(y.z), from_bf16(y.w), factor)};
    }
    if (QUANTISES && threadIdx.x % 4 == 0) a.value_scales[first / 16] = scale;
}

extern "C" __global__ __cluster_dims__(BLOCKS, 1, 1)
    __launch_bounds__(256, 1) void mhc_mix(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared>();
    int lane = threadIdx.x % 32, stride = gridDim.x / BLOCKS * 8;
    UNROLL
    for (int i = 0; i < 48; i++) {
        int stream = i / 12, piece = i / 3 % 4, logit = i % 3 * 8 + lane / 4;
        copy_16(address(&s.projection[threadIdx.x / 32][stream][piece][i % 3][lane]),
                a.projection + (4 * logit + stream) * (HIDDEN / 8) + first_piece() + 4 * piece);
    }
    if (threadIdx.x < 128) s.weight[threadIdx.x] = a.weight[blockIdx.x % BLOCKS * 128 + threadIdx.x];
    float scale = a.scale[lane % 4], base = a.base[lane % 4];
    if (threadIdx.x == 0) s.logits_in.start(1), s.norm_in.start(1);
    finish_copies();
    __syncthreads();
    arrive_in_cluster(), wait_for_cluster();
    pdl_wait();

    // Tokens past the last repeat it, and are not stored. Neither exchange can overwrite what a block has yet to read,
    // since the other one lies between.
    Inputs inputs;
    UNROLL
    for (int piece = 0; piece < 4; piece++)
        load_piece(inputs, a, min(int(blockIdx.x / BLOCKS * 8) + lane / 4, a.num_tokens - 1), piece);
    for (int first = blockIdx.x / BLOCKS * 8, turn = 0; first < a.num_tokens; first += stride, turn++) {
        if (threadIdx.x == 0)
            s.logits_in.arrive_expecting(sizeof(s.by_block)), s.norm_in.arrive_expecting(sizeof(s.norm_parts));
        i64 token = first + lane / 4;
        Pieces streams[4], x;
        float sums[2][4] = {};
        prefetch_tokens(a, first + stride);
        UNROLL
        for (int piece = 0; piece < 4; piece++) { // interleaved, so that arithmetic goes on while memory is waited for
            update(streams, inputs, piece);
            if (first + stride < a.num_tokens)
                load_piece(inputs, a, min(first + stride + lane / 4, a.num_tokens - 1), piece);
            UNROLL
            for (int stream = 0; stream < 4; stream++) {
                uint4 *to = a.streams + (4 * token + stream) * (HIDDEN / 8) + first_piece() + 4 * piece;
                if (UPDATES && token < a.num_tokens && piece % 2) // whole lines of the cache at once
                    to[-4] = streams[stream][piece - 1], to[0] = streams[stream][piece];
                add_logits(sums, s.projection[threadIdx.x / 32][stream][piece], streams[stream][piece]);
            }
        }
        share_logits(s, sums);
        s.logits_in.wait(turn);
        if (blockIdx.x % BLOCKS == 0 && first + threadIdx.x / 32 < a.num_tokens)
            a.logits[32 * first + threadIdx.x] = whole_sum(s, min(lane, SQUARES), threadIdx.x / 32);
        read_streams(x, a, s, streams, scale, base);
        s.norm_in.wait(turn);
        store_normed(x, a, s, token);
    }
}
