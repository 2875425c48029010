// How two warpgroups attend for 64 tokens each, over tiles of keys and values that other warps fetch.
//
// They go from the last tile to the first, and alternate on the tensor cores. In its turn, a warpgroup starts the next
// keys' scores and the previous keys' weighted values. It then works on the softmax while the other has the tensor
// cores.
//
// The file that includes this defines a head's WIDTH, the KEYS of a tile, the STAGES, and whether all IS_FP16.

// The last tiles, in which some of a block's 128 tokens may not see every key.
constexpr int MASKED_TURNS = 1 + (127 + KEYS - 1) / KEYS;
constexpr int PART_WIDTH = WIDTH < 128 ? WIDTH : 128; // the columns of values that one wgmma takes

using Tile = u8[WIDTH / 64][KEYS * 128]; // by 64 columns
using Scores = float[KEYS / 2];
using Weights = u32[KEYS / 4];
using Totals = float[WIDTH / PART_WIDTH][PART_WIDTH / 2];

struct Shared {
    u8 q[WIDTH / 64][128 * 128]; // and in the end the outputs
    Tile keys[STAGES], values[STAGES];
    Ring<STAGES> key_ring, value_ring;
};

// A warp moves its own 16 tokens, in pieces of 16 bytes. `move` gets a token, the piece's number and its place in `q`.
template <class Move> INLINE void for_pieces(Shared &s, int warp, Move move) {
    constexpr int PIECES = WIDTH / 8;
    UNROLL
    for (int i = 0; i < PIECES / 2; i++) {
        int token = 16 * warp + 32 / PIECES * i + threadIdx.x % 32 / PIECES, piece = threadIdx.x % PIECES;
        move(token, piece, s.q[piece / 8] + swizzled(token, piece % 8));
    }
}

INLINE void start_scores(Scores &scores, Shared &s, int turn, int group) {
    u32 q = operand(s.q) + 512 * group, keys = operand(s.keys) + turn % STAGES * (sizeof(Tile) / 16);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < WIDTH / 16; k++) {
        u32 left = q + k / 4 * (sizeof s.q[0] / 16) + k % 4 * 2, right = keys + k / 4 * (KEYS * 8) + k % 4 * 2;
        if (IS_FP16) wgmma_fp16(scores, left, right, k);
        else wgmma_bf16<false>(scores, left, right, k);
    }
    wgmma_commit();
}

INLINE void start_values(Totals &totals, Weights &weights, Shared &s, int turn) {
    u32 values = operand(s.values) + turn % STAGES * (sizeof(Tile) / 16);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < KEYS / 16; k++) {
        UNROLL
        for (int part = 0; part < WIDTH / PART_WIDTH; part++) {
            u32 right = values + part * (KEYS * 16) + 128 * k;
            if (IS_FP16) wgmma_fp16_from_registers(totals[part], weights + 4 * k, right, KEYS * 128);
            else wgmma_from_registers(totals[part], weights + 4 * k, right, KEYS * 128);
        }
    }
    wgmma_commit();
}

INLINE void pin(Totals &totals, Weights &weights) {
    UNROLL
    for (auto &part : totals) pin(part);
    pin(weights);
}

// The running softmax of a thread's two tokens.
struct Softmax {
    int last_keys[2];                  // that they see
    float peaks[2] = {-1e30f, -1e30f}; // finite, since a token may see none of the last keys
    float sums[2] = {}, rescales[2];

    INLINE void hide_later(Scores &scores, int first_key) {
        int seen[2] = {last_keys[0] - first_key - int(threadIdx.x % 4 * 2),
                       last_keys[1] - first_key - int(threadIdx.x % 4 * 2)};
        UNROLL
        for (int i = 0; i < KEYS / 2; i++) scores[i] = i / 4 * 8 + i % 2 <= seen[i / 2 % 2] ? scores[i] : -INFINITE;
    }

    INLINE void weigh(Scores &scores, float scale) {
        float new_peaks[2] = {peaks[0], peaks[1]}, offsets[2];
        UNROLL
        for (int i = 0; i < KEYS / 2; i++) new_peaks[i / 2 % 2] = fmaxf(new_peaks[i / 2 % 2], scores[i]);
        UNROLL
        for (int h = 0; h < 2; h++) {
            UNROLL
            for (int lanes = 1; lanes < 4; lanes *= 2)
                new_peaks[h] = fmaxf(new_peaks[h], __shfl_xor_sync(ALL_LANES, new_peaks[h], lanes));
            sums[h] *= rescales[h] = power_of_2((peaks[h] - new_peaks[h]) * scale);
            peaks[h] = new_peaks[h], offsets[h] = -new_peaks[h] * scale;
        }
        UNROLL
        for (int i = 0; i < KEYS / 2; i++)
            sums[i / 2 % 2] += scores[i] = power_of_2(scores[i] * scale + offsets[i / 2 % 2]);
    }

    INLINE void rescale(Totals &totals) {
        if (!__any_sync(ALL_LANES, rescales[0] != 1 || rescales[1] != 1)) return;
        UNROLL
        for (int i = 0; i < WIDTH / 2; i++) totals[i / 64][i % 64] *= rescales[i / 2 % 2];
    }

    // Normalises the totals, and gives their log-sum-exps to base 2.
    INLINE void finish(Totals &totals, float (&log_sums)[2], float scale) {
        float factors[2];
        UNROLL
        for (int h = 0; h < 2; h++) {
            float sum = sum_of_four_lanes(sums[h]);
            factors[h] = reciprocal(sum), log_sums[h] = peaks[h] * scale + __log2f(sum);
        }
        UNROLL
        for (int i = 0; i < WIDTH / 2; i++) totals[i / 64][i % 64] *= factors[i / 2 % 2];
    }
};

INLINE void narrow(Weights &weights, const Scores &scores) {
    UNROLL
    for (int i = 0; i < KEYS / 4; i++)
        weights[i] = IS_FP16 ? to_fp16(scores[2 * i], scores[2 * i + 1]) : to_bf16(scores[2 * i], scores[2 * i + 1]);
}

// Adds to `totals` for so many tiles before `stop_key`. The queries must be in place. `on_last_values` may change the
// tile of values that comes first, before it is used.
template <class Change>
INLINE void attend_to_tiles(Totals &totals, Softmax &softmax, Shared &s, int group, int stop_key, int key_tiles,
                            float log2_scale, Change on_last_values) {
    Scores scores;
    Weights weights;
    s.key_ring.wait_until_filled(0);
    start_scores(scores, s, 0, group);
    wgmma_wait<0>();
    pin(scores);
    s.key_ring.release(0);
    softmax.hide_later(scores, stop_key - KEYS);
    softmax.weigh(scores, log2_scale);
    narrow(weights, scores);
    s.value_ring.wait_until_filled(0);
    on_last_values();
    if (group == 1) pass_turn(0);
    _Pragma("unroll 1")
    for (int turn = 1; turn < key_tiles; turn++) {
        s.key_ring.wait_until_filled(turn);
        wait_for_turn(group);
        pin(totals, weights);
        start_scores(scores, s, turn, group);
        start_values(totals, weights, s, turn - 1);
        pass_turn(1 - group);
        wgmma_wait<1>();
        pin(scores);
        s.key_ring.release(turn);
        if (turn < MASKED_TURNS) softmax.hide_later(scores, stop_key - KEYS * (1 + turn));
        softmax.weigh(scores, log2_scale);
        pin(scores);
        s.value_ring.wait_until_filled(turn); // here, it also keeps the compiler from moving the next wait up
        wgmma_wait<0>();
        pin(totals, weights);
        s.value_ring.release(turn - 1);
        softmax.rescale(totals);
        narrow(weights, scores);
    }
    if (group == 0) wait_for_turn(0); // so that no barrier is left half-way
    pin(totals, weights);
    start_values(totals, weights, s, key_tiles - 1);
    wgmma_wait<0>();
    pin(totals, weights);
}

// In bf16, for `for_pieces` to take.
INLINE void replace_queries(Shared &s, const Totals &totals, int line) {
    UNROLL
    for (int h = 0; h < 2; h++) {
        UNROLL
        for (int piece = 0; piece < WIDTH / 8; piece++) {
            const float *pair = totals[piece / 16] + piece % 16 * 4 + 2 * h;
            reinterpret_cast<u32 *>(s.q[piece / 8] + swizzled(line + 8 * h, piece % 8))[threadIdx.x % 4] =
                to_bf16(pair[0], pair[1]);
        }
    }
    __syncwarp();
}
