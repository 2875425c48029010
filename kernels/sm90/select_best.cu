// DSA's selection: the exact best COUNT of each row of scores [tokens, keys], as a slot mapping in position order.
//
// A block takes one token's row, and reads it twice. The first pass counts its scores into even bins over the range of
// a sample. A higher score never has a lower bin, so only one bin holds both winners and losers. The second pass marks
// all above that bin, and lists those within it, which are then ranked. If they are too many, as when scores tie, up to
// six more passes each find 11 bits of the threshold instead. Atomics only count and mark, so results repeat.

#include "instructions.cuh"

constexpr int THREADS = 512, WARPS = THREADS / 32, BIN_BITS = 11, BINS = 1 << BIN_BITS, THREAD_BINS = BINS / THREADS;

struct Arguments {
    const float *scores;
    const int *positions, *slots, *page_tables;
    int *selected;
    int first_token, table_width, width;
};

// The bin that has the last winner.
struct Border {
    int bin, winners, size;
};

struct Shared {
    u64 listed[THREADS];
    int counts[BINS]; // and in the end the chosen positions
    int by_warp[WARPS], num_listed;
    Border border;
    float lows[WARPS], highs[WARPS];
    u32 marks[1]; // a bit for each key
};

// No two of a row are equal: -0 ties with 0, and ties go to the earlier position.
INLINE u64 rank_key(float score, int position) {
    int bits = __float_as_int(score == 0 ? 0.f : score);
    return u64(bits ^ (bits >> 31 | 0x80000000)) << 32 | ~u32(position);
}

INLINE void widen(float &low, float &high) {
    UNROLL
    for (int lanes = 1; lanes < 32; lanes *= 2)
        low = fminf(low, __shfl_xor_sync(ALL_LANES, low, lanes)),
        high = fmaxf(high, __shfl_xor_sync(ALL_LANES, high, lanes));
}

// Calls `use` with each eight scores, and the position of their first.
template <class Use> INLINE void read_row(const float *scores, int seen, Use use) {
    _Pragma("unroll 2")
    for (int start = 8 * threadIdx.x; start < seen; start += 8 * THREADS) {
        const float4 *from = reinterpret_cast<const float4 *>(scores + start);
        float4 x = __ldg(from), y = __ldg(from + 1);
        const float eight[8] = {x.x, x.y, x.z, x.w, y.x, y.y, y.z, y.w};
        use(eight, start);
    }
}

INLINE void empty_bins(Shared &s) {
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) s.counts[bin] = 0;
}

// Counts the row into empty bins by `bin_of(score, position)`, and leaves out those for which that is no bin.
template <class Bin> INLINE Border find_border(Shared &s, const float *scores, int seen, int winners, Bin bin_of) {
    read_row(scores, seen, [&](const float (&x)[8], int start) {
        UNROLL
        for (int i = 0; i < 8; i++)
            if (start + i < seen)
                if (auto bin = bin_of(x[i], start + i); bin < BINS) atomicAdd(&s.counts[bin], 1);
    });
    __syncthreads();
    int thread_count = 0, top_bin = BINS - 1 - THREAD_BINS * threadIdx.x;
    UNROLL
    for (int i = 0; i < THREAD_BINS; i++) thread_count += s.counts[top_bin - i];
    for (int above = running_sum(thread_count, s.by_warp).x, bin = top_bin;
         above < winners && bin > top_bin - THREAD_BINS; above += s.counts[bin--])
        if (above + s.counts[bin] >= winners) s.border = {bin, winners - above, s.counts[bin]};
    __syncthreads();
    return s.border;
}

// Marks the winners, however the scores lie. No two keys are equal, so at the last digit the border has only winners.
INLINE void mark_by_digits(Shared &s, const float *scores, int seen) {
    u64 threshold = 0;
    Border border = {0, COUNT, seen};
    for (int shift = 5 * BIN_BITS; border.size > border.winners; shift -= BIN_BITS) {
        empty_bins(s);
        __syncthreads();
        border = find_border(s, scores, seen, border.winners,
                             [&](float x, int position) { return (rank_key(x, position) ^ threshold) >> shift; });
        threshold |= u64(border.bin) << shift;
    }
    read_row(scores, seen, [&](const float (&x)[8], int start) {
        u32 wins = 0;
        UNROLL
        for (int i = 0; i < 8; i++) wins |= (start + i < seen && rank_key(x[i], start + i) >= threshold) << i;
        reinterpret_cast<u8 *>(s.marks)[start / 8] = wins;
    });
}

extern "C" __global__ __launch_bounds__(THREADS, 4) void select_best(const __grid_constant__ Arguments a) {
    Shared &s = shared_memory<Shared, 13>();
    int token = a.first_token + blockIdx.x, seen = (a.positions[token] + 1) / POOL, thread = threadIdx.x;
    if (seen <= COUNT) return;
    const float *scores = a.scores + i64(blockIdx.x) * a.width;
    const int *table = a.page_tables + i64(a.slots[token]) * a.table_width;
    int words = (seen + 31) / 32;

    float low = scores[u64(thread) * seen / THREADS], high = low;
    empty_bins(s);
    if (thread == 0) s.num_listed = 0, s.marks[words - 1] = 0;
    widen(low, high);
    s.lows[thread / 32] = low, s.highs[thread / 32] = high;
    __syncthreads();
    low = s.lows[thread % WARPS], high = s.highs[thread % WARPS];
    widen(low, high);
    float slope = 0.5f * reciprocal(high - low), offset = -low * slope; // half the bins lie above the sample
    if (!(slope > 0 && slope < 1e30f)) slope = offset = 0;
    auto bin_of = [&](float x) {
        return __float_as_int(fmaf(__saturatef(fmaf(x, slope, offset)), BINS - 1, 1 << 23)) & BINS - 1;
    };

    Border border = find_border(s, scores, seen, COUNT, [&](float x, int) { return bin_of(x); });
    if (border.size > THREADS) {
        mark_by_digits(s, scores, seen);
    } else {
        read_row(scores, seen, [&](const float (&x)[8], int start) {
            u32 above = 0, within = 0, live = (1 << min(8, seen - start)) - 1;
            UNROLL
            for (int i = 0; i < 8; i++)
                above |= (bin_of(x[i]) > border.bin) << i, within |= (bin_of(x[i]) == border.bin) << i;
            reinterpret_cast<u8 *>(s.marks)[start / 8] = above & live;
            for (within &= live; within; within &= within - 1) {
                int position = start + __ffs(within) - 1;
                s.listed[atomicAdd(&s.num_listed, 1)] = rank_key(scores[position], position);
            }
        });
        __syncthreads();
        if (thread < border.size) {
            int better = 0;
            for (int other = 0; other < border.size; other++) better += s.listed[other] > s.listed[thread];
            if (u32 position = ~s.listed[thread]; better < border.winners)
                atomicOr(&s.marks[position / 32], 1u << position % 32);
        }
    }
    __syncthreads();

    int share = (words + THREADS - 1) / THREADS, first = share * thread, stop = min(first + share, words), marked = 0;
    for (int word = first; word < stop; word++) marked += __popc(s.marks[word]);
    for (int word = first, place = running_sum(marked, s.by_warp).x; word < stop; word++)
        for (u32 bits = s.marks[word]; bits; bits &= bits - 1) s.counts[place++] = (32 * word + __ffs(bits) - 1) * POOL;
    __syncthreads();
    UNROLL
    for (int place = thread; place < COUNT; place += THREADS) {
        u32 position = s.counts[place];
        a.selected[i64(token) * COUNT + place] = __ldg(table + position / PAGE_SIZE) * PAGE_SIZE + position % PAGE_SIZE;
    }
}
