// What the two kernels of undivided MLA share. It follows instructions.cuh.
//
// Their scores are the sums of a wgmma with 64 keys on its wide side, and N columns for heads. Softmax weights are
// measured against a running maximum that moves only when a score passes it by HEADROOM. Most tiles then need no
// maximum across warps, and no rescaling.

struct Arguments {
    const bf16 *q;
    const u8 *latents;
    const bf16 *rope_keys;
    const int *positions, *slots, *page_tables, *selected;
    bf16 *out;
    float *parts, *log_sums;
    int num_tokens, num_splits, table_width, latent_stride, rope_stride;
    int has_keys_early; // only q comes from the previous kernel
    float scale;
};

constexpr int MAX_N = 32;
constexpr float HEADROOM = 8;

// One split of a token's keys. Those are its selected pools, if any, and then the positions just before its own.
struct Split {
    int token, slot, split, first, stop, num_selected, skipped;

    // A prompt's first tokens are the shortest, and come last so that the blocks end together.
    INLINE Split(const Arguments &a, int index)
        : token(a.num_tokens - 1 - index / a.num_splits), slot(a.slots[token]), split(index % a.num_splits) {}

    INLINE void take_share(const Arguments &a, int position) {
        int seen = __shfl_sync(ALL_LANES, position, 0) + 1;
        num_selected = seen / POOL > COUNT ? COUNT * POOL : 0;
        int num_keys = num_selected ? num_selected + seen % POOL : seen;
        int share = (num_keys + 64 * a.num_splits - 1) / (64 * a.num_splits) * 64;
        first = split * share, stop = min(first + share, num_keys), skipped = seen - num_keys;
    }

    // Where a head's result lies in `parts` and in `log_sums`.
    INLINE int part(const Arguments &a, int head) const { return (token * HEADS + head) * a.num_splits + split; }
};

// Four warps gather a tile of 64 keys. Eight threads share a key, and each thread has a piece of four keys.
template <int LATENT_BYTES> struct Gatherer {
    const Arguments &a;
    const Split &split;
    u32 entries[4];
    const u8 *latents[4];
    const bf16 *rope_keys[4];

    INLINE Gatherer(const Arguments &a, const Split &split) : a(a), split(split) { look_up(split.first); }

    // Past `stop` the last key is repeated, since other entries may hold NaNs.
    INLINE u32 key_at(int start, int i) const {
        return min(start + 16 * i + int(threadIdx.x % 128 / 8), split.stop - 1);
    }

    INLINE void look_up(int start) {
        const int *table = a.page_tables + i64(split.slot) * a.table_width;
        UNROLL
        for (int i = 0; i < 4; i++) {
            u32 key = key_at(start, i);
            entries[i] = __ldg(key < split.num_selected ? a.selected + i64(split.token) * COUNT + key / POOL
                                                        : table + (key + split.skipped) / PAGE_SIZE);
        }
    }

    // Points to the thread's pieces of a tile, and looks up the next tile's. Tiles must be taken in order.
    INLINE void locate(int start) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            u32 key = key_at(start, i), piece = threadIdx.x % 8;
            u32 index = key < split.num_selected ? entries[i] + key % POOL
                                                 : entries[i] * PAGE_SIZE + (key + split.skipped) % PAGE_SIZE;
            i64 page = index / PAGE_SIZE;
            latents[i] = a.latents + (page * a.latent_stride + index % PAGE_SIZE * 512) * LATENT_BYTES + 16 * piece;
            rope_keys[i] = a.rope_keys + page * a.rope_stride + index % PAGE_SIZE * 64 + 8 * piece;
        }
        look_up(start + 64);
    }

    INLINE void prefetch_tile() const {
        UNROLL
        for (int i = 0; i < 4; i++) {
            prefetch_line(latents[i] + threadIdx.x % 8 * (64 * LATENT_BYTES - 16));
            if (ROPE) prefetch_line(rope_keys[i]);
        }
    }
};

// A thread has N / 4 columns. Sum i of an MMA belongs to its column `column_index(i)`.
INLINE int column_index(int i) { return i / 4 * 2 + i % 2; }
INLINE int column_of(int h) { return h / 2 * 8 + threadIdx.x % 4 * 2 + h % 2; }

// Reduces over all four warps. They must synchronise once more before the next call.
template <int N, class Join> INLINE void join_by_column(float (&values)[N / 4], float (&by_warp)[4][MAX_N], Join join) {
    UNROLL
    for (int h = 0; h < N / 4; h++) {
        UNROLL
        for (int lanes = 4; lanes < 32; lanes *= 2)
            values[h] = join(values[h], __shfl_xor_sync(ALL_LANES, values[h], lanes));
        if (threadIdx.x % 32 < 4) by_warp[threadIdx.x / 32][column_of(h)] = values[h];
    }
    sync_warpgroup();
    UNROLL
    for (int h = 0; h < N / 4; h++) {
        const float *parts = &by_warp[0][column_of(h)];
        values[h] = join(join(parts[0], parts[MAX_N]), join(parts[2 * MAX_N], parts[3 * MAX_N]));
    }
}

// Moves the maxima that `scores` pass, and calls `shrink` with each of the thread's columns and the factor for its
// sums.
template <int N, class Shrink>
INLINE void raise_peaks(const float (&scores)[N / 2], float (&peaks)[N / 4], float (&by_warp)[4][MAX_N],
                        Shrink shrink) {
    float higher[N / 4];
    UNROLL
    for (int h = 0; h < N / 4; h++)
        higher[h] = fmaxf(peaks[h], fmaxf(scores[h / 2 * 4 + h % 2], scores[h / 2 * 4 + h % 2 + 2]));
    join_by_column<N>(higher, by_warp, [](float x, float y) { return fmaxf(x, y); });
    UNROLL
    for (int h = 0; h < N / 4; h++) {
        if (higher[h] <= peaks[h] + HEADROOM) higher[h] = peaks[h]; // whatever the other columns do
        shrink(h, power_of_2(peaks[h] - higher[h]));
        peaks[h] = higher[h];
    }
}
