// The GEMM of packed weights for few rows: dense, or with TOP_K > 0 either of the experts' two, in route order.
// It needs nothing that an A100 lacks, and runs on every GPU.
//
// A warp loads 32 weight rows straight into its registers, DEPTH steps ahead, and multiplies them by up to 8 rows of x.
// A block has TILES times SPLITS warps. The SPLITS take turns along K, and their sums are added in order.
// Only the gate and up GEMM must wait for its routes. The others start to load while the previous kernel still runs.

#include "packed.cuh"

constexpr int ROWS = 8, ROUNDS = STEPS / SPLITS, DEPTH = ROUNDS > 1 ? 2 : 1, THREAD_COLUMNS = GATED ? 2 : 4;
// INT8 needs more registers, and so do short rows on Blackwell.
constexpr int MOST_WARPS = CODE == INT8 ? 8 : __CUDA_ARCH__ >= 1000 && SPLITS == 1 ? 12 : 16;
constexpr int WARPS = TILES * SPLITS, RESIDENT = MOST_WARPS / WARPS;

#include "routes.cuh"

struct Arguments {
    const u8 *codes;
    const ScalePair *scales;
    const u16 *zeros;
    const float *outer_scale;
    const uint4 *x;
    const bf16 *bias;
    bf16 *out;
    const int *expert_ids;
    int num_rows;
    float limit;
};

// Where a thread's operands start. In each round, it takes the step `split` of the next SPLITS.
struct Reader {
    const uint4 *codes, *x;
    const ScalePair *scales;
    const u16 *zeros;
    int first_k;

    INLINE Reader(const Arguments &a, int expert, int first, int x_row, int split) {
        first_k = 128 * split + threadIdx.x % 4 * 32;
        codes = reinterpret_cast<const uint4 *>(a.codes) + ((i64(expert) * N + first) * K + first_k) / 32 * PIECES;
        x = a.x + (x_row * K + first_k) / 8;
        i64 first_pair = (i64(expert) * (K / GROUP) * N + first) / 2;
        scales = a.scales + first_pair, zeros = a.zeros + first_pair;
    }

    // The last step may be a part of one. Lanes beyond K then multiply zeros.
    INLINE bool is_beyond(int round) const { return K % 128 && first_k + 128 * SPLITS * round >= K; }

    INLINE void load(Packed &to, int round) const {
        if (is_beyond(round)) return void(to = {});
        UNROLL
        for (int i = 0; i < 4 * PIECES; i++) {
            int offset = (weight_row(0, i / PIECES) * (K / 32) + 4 * SPLITS * round) * PIECES + i % PIECES;
            to.codes[i / PIECES][i % PIECES] = load_once(codes + offset);
        }
        u32 first_group = u32(first_k + 128 * SPLITS * round) / GROUP;
        UNROLL
        for (int i = 0; i < 2 * THREAD_GROUPS; i++) {
            u32 pair = (first_group + i / 2) * (N / 2) + weight_row(0, i % 2 * 2) / 2;
            to.scales[i / 2][i % 2] = __ldg(scales + pair);
            if (HAS_ZEROS) to.zeros[i / 2][i % 2] = __ldg(zeros + pair);
        }
    }

    INLINE void load(uint4 (&to)[4], int round) const {
        UNROLL
        for (int eight = 0; eight < 4; eight++)
            to[eight] = is_beyond(round) ? uint4{} : __ldca(x + 16 * SPLITS * round + eight);
    }
};

INLINE void add_step(float (&sums)[2][4], const Packed &packed, const uint4 (&x)[4]) {
    UNROLL
    for (int eight = 0; eight < 4; eight++) {
        u32 left[2][2][4];
        unpack(packed, eight, left);
        UNROLL
        for (int k = 0; k < 2; k++) {
            u32 early = word(x[eight], k), late = word(x[eight], k + 2);
            UNROLL
            for (int half = 0; half < 2; half++)
                mma_bf16(sums[half], left[half][k], __byte_perm(early, late, 0x5410), __byte_perm(early, late, 0x7632));
        }
    }
}

INLINE void multiply(float (&sums)[2][4], const Reader &reader) {
    Packed packed[DEPTH];
    uint4 x[DEPTH][4];
    UNROLL
    for (int i = 0; i < DEPTH; i++) reader.load(packed[i], i);
    pdl_wait();
    UNROLL
    for (int i = 0; i < DEPTH; i++) reader.load(x[i], i);
    _Pragma("unroll 1")
    for (int first = 0; first < ROUNDS; first += DEPTH) {
        UNROLL
        for (int i = 0; i < DEPTH; i++) {
            if (ROUNDS % DEPTH && first + i >= ROUNDS) break;
            add_step(sums, packed[i], x[i]);
            int next = first + i + DEPTH;
            if (next < ROUNDS) reader.load(packed[i], next), reader.load(x[i], next);
        }
    }
}

extern "C" __global__ __launch_bounds__(32 * WARPS, RESIDENT) void packed_skinny(const __grid_constant__ Arguments a) {
    __shared__ int routes[ROWS];
    __shared__ float parts[TILES][SPLITS][8][32];
    int lane = threadIdx.x % 32, tile = warp_index() / SPLITS, split = warp_index() % SPLITS;
    int expert = 0, count = min(ROWS, a.num_rows - int(ROWS * blockIdx.y));
    if (TOP_K) {
        if (GATED) pdl_wait();
        int2 work = take_routes(a.expert_ids, a.num_rows, routes);
        expert = work.x, count = work.y;
        if (!count) return;
    }
    auto out_row = [&](int row) -> int { return TOP_K ? routes[row] : ROWS * blockIdx.y + row; };
    int first = (8 * (TILES * blockIdx.x + tile) + lane / 4) * THREAD_COLUMNS;
    int x_row = out_row(min(lane / 4, count - 1)) / (GATED ? max(1, TOP_K) : 1);
    Epilogue epilogue(a.outer_scale, a.bias, expert, first);
    float sums[2][4] = {};
    multiply(sums, Reader(a, expert, first, x_row, split));
    if (SPLITS > 1) {
        UNROLL
        for (int i = 0; i < 8; i++) parts[tile][split][i][lane] = sums[i / 4][i % 4];
        __syncthreads();
        if (split) return;
        UNROLL
        for (int i = 8; i < 8 * SPLITS; i++) sums[i / 4 % 2][i % 4] += parts[tile][i / 8][i % 8][lane];
    }
    UNROLL
    for (int i = 0; i < 2; i++) {
        if (int row = lane % 4 * 2 + i; row < count)
            epilogue.store<false>({sums[0][i], sums[0][2 + i], sums[1][i], sums[1][2 + i]}, a.limit,
                                  a.out + out_row(row) * OUT_N, first);
    }
}
