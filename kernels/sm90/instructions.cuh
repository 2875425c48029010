// Hopper's instructions, and some older ones, as functions. This file includes nothing, so NVRTC needs no CUDA toolkit.
//
// A tile in shared memory has rows of 128 bytes, and starts at a multiple of 1,024. See `swizzled`. A wgmma makes 64 x
// n sums, with a warpgroup of four warps. With `line` = 16 * warp + lane / 4, a thread's sum[4 * j + 2 * h + e] is row
// line + 8 * h, column 8 * j + 2 * (lane % 4) + e.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITE __int_as_float(0x7F800000)

using u8 = unsigned char;
using u16 = unsigned short;
using bf16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xFFFFFFFF;

enum Format { PLAIN, BY_CHANNEL, BY_BLOCK }; // of weights: bf16, or FP8 with scales

struct alignas(64) TensorMap {
    u8 opaque[128];
};

// The launch must ask for ROOM kibibytes.
template <class Layout, int ROOM = 227> INLINE Layout &shared_memory() {
    static_assert(sizeof(Layout) <= ROOM * 1024);
    extern __shared__ __align__(1024) u8 all_shared[];
    return *reinterpret_cast<Layout *>(all_shared);
}

INLINE u32 address(const void *shared) { return __cvta_generic_to_shared(shared); }

// Where 16-byte piece `piece` of a tile's row lies. Eight rows' pieces then fall into different banks.
INLINE u32 swizzled(int row, int piece) { return 128 * row + 16 * (piece ^ row % 8); }

// The same in every lane, and known to the compiler to be so.
INLINE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

INLINE u32 to_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float2 from_bf16(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }

INLINE u32 to_fp16(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE u32 bf16_to_fp16(u32 pair) { return to_fp16(from_bf16(pair).x, from_bf16(pair).y); }

INLINE float2 from_fp16(u32 pair) {
    float2 values;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

// These work on pairs of bf16, subnormal ones too. GPUs before Hopper have only the first as an instruction.
INLINE u32 multiply_add(u32 left, u32 right, u32 addend) {
    u32 pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(left), "r"(right), "r"(addend));
    return pair;
}
INLINE u32 times(u32 left, u32 right) { return multiply_add(left, right, 0); }

// One of a pair, twice. Written so, it costs the instruction that takes it nothing.
INLINE u32 twice(u32 pair, int which) {
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[which]));
    return pair;
}

// Two bytes as a pair of signed 16-bit integers.
INLINE u32 sign_extended(u32 bytes) {
    asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(bytes));
    return bytes;
}

INLINE u32 to_fp8(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

// Four values, exactly. fp16 is the only type that FP8 widens to in one instruction.
INLINE uint2 fp8_to_fp16(u32 four) {
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(four));
    return pairs;
}

// Eight values, exactly. They have so few bits that a float's upper half holds them, and cutting is faster than
// rounding.
INLINE uint4 fp8_to_bf16(uint2 eight) {
    uint2 low = fp8_to_fp16(eight.x), high = fp8_to_fp16(eight.y);
    auto cut = [](u32 pair) {
        return __byte_perm(__float_as_uint(from_fp16(pair).x), __float_as_uint(from_fp16(pair).y), 0x7632);
    };
    return {cut(low.x), cut(low.y), cut(high.x), cut(high.y)};
}

INLINE float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

template <class Four> INLINE auto &word(Four &four, int i) {
    return i == 0 ? four.x : i == 1 ? four.y : i == 2 ? four.z : four.w;
}

INLINE float sum_of_four_lanes(float value) {
    return value += __shfl_xor_sync(ALL_LANES, value, 1), value + __shfl_xor_sync(ALL_LANES, value, 2);
}

INLINE float max_magnitude(float peak, float2 pair) { return fmaxf(peak, fmaxf(fabsf(pair.x), fabsf(pair.y))); }

// As `quantise` has it, for a group that so many neighbouring lanes hold.
template <int LANES> INLINE float fp8_scale(float peak) {
    UNROLL
    for (int lanes = 1; lanes < LANES; lanes *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, lanes));
    return fmaxf(peak, 1e-10f) * (1.f / 448);
}

INLINE u32 to_fp8(float2 low, float2 high, float factor) {
    return to_fp8(low.x * factor, low.y * factor) | to_fp8(high.x * factor, high.y * factor) << 16;
}

INLINE float sigmoid(float x) { return reciprocal(1 + power_of_2(x * -1.44269504f)); }

INLINE float swiglu(float gate, float up, float limit) {
    return gate = fminf(gate, limit), gate * sigmoid(gate) * fmaxf(fminf(up, limit), -limit);
}

// The sums of `value` over the block's threads before this one, and over all.
template <int SIZE> INLINE int2 running_sum(int value, int (&by_warp)[SIZE]) {
    int lane = threadIdx.x % 32, sum = value;
    UNROLL
    for (int lanes = 1; lanes < 32; lanes *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, sum, lanes);
        if (lane >= lanes) sum += earlier;
    }
    __syncthreads();
    if (lane == 31) by_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    int part = lane < SIZE ? by_warp[lane] : 0;
    return {sum - value + __reduce_add_sync(ALL_LANES, lane < threadIdx.x / 32 ? part : 0),
            __reduce_add_sync(ALL_LANES, part)};
}

// For a kernel that is launched with PDL: waits for the end of the one before it, and lets the next be launched.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel be launched even before that, so that it can fetch its weights for longer.
INLINE void pdl_release() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Makes the compiler keep a pointer in registers, and not work it out again at each use.
template <class Value> INLINE const Value *in_registers(const Value *pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
}

// An mbarrier, which counts arrivals and bytes. When all are in, its phase ends and the next begins.
struct Barrier {
    u64 state;

    INLINE void start(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(this)), "r"(arrivals) : "memory");
    }
    INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(this)) : "memory"); }
    INLINE void arrive_as_warp() {
        __syncwarp();
        if (threadIdx.x % 32 == 0) arrive();
    }
    // Once they are in, a wgmma may read them with no `publish_shared`.
    INLINE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address(this)) : "memory");
    }
    INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(this)), "r"(bytes)
                     : "memory");
    }
    // For the end of a phase, counted from 0. Phase -1 has ended from the start.
    INLINE void wait(u32 phase) {
        asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
                     "@!ended bra again; }" ::"r"(address(this)),
                     "r"(phase % 2)
                     : "memory");
    }
};

// A pipeline: slots that one side fills and the other empties. `turn` counts the slots that a side has gone through.
template <int SLOTS> struct Ring {
    Barrier filled[SLOTS], emptied[SLOTS];

    INLINE void start(int fillers, int emptiers) {
        for (int slot = 0; slot < SLOTS; slot++) filled[slot].start(fillers), emptied[slot].start(emptiers);
    }
    INLINE Barrier &wait_for_room(u32 turn) {
        emptied[turn % SLOTS].wait(turn / SLOTS - 1);
        return filled[turn % SLOTS];
    }
    INLINE void wait_until_filled(u32 turn) { filled[turn % SLOTS].wait(turn / SLOTS); }
    INLINE void release(u32 turn) { emptied[turn % SLOTS].arrive_as_warp(); }
};

// Every thread of a cluster calls both, after the start of any barrier that other blocks will `send` to.
INLINE void arrive_in_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Writes to `place` as another block of the cluster has it, and counts 4 bytes on that block's `barrier`.
INLINE void send(int block, float &place, float value, Barrier &barrier) {
    asm volatile("{ .reg .u32 to, bar; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 bar, %3, %0;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [bar]; }" ::"r"(block),
                 "r"(address(&place)), "r"(__float_as_uint(value)), "r"(address(&barrier))
                 : "memory");
}

// Synchronises four warps, at barrier 1 or 2.
INLINE void sync_warpgroup(int barrier = 1) { asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory"); }

// These make two warpgroups alternate.
INLINE void wait_for_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(3 + group) : "memory"); }
INLINE void pass_turn(int to) { asm volatile("bar.arrive %0, 256;" ::"r"(3 + to) : "memory"); }

INLINE bool sync_warpgroup_any(bool value) {
    u32 any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 1, 128, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(u32(value))
                 : "memory");
    return any;
}

template <int SIZE> INLINE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(SIZE)); }
template <int SIZE> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(SIZE)); }

// A load that bypasses L1, and that the compiler may not move.
INLINE uint4 load_once(const uint4 *from) {
    uint4 piece;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
                 : "l"(from)
                 : "memory");
    return piece;
}
INLINE uint2 load_once(const uint2 *from) {
    uint2 piece;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
                 : "=r"(piece.x), "=r"(piece.y)
                 : "l"(from)
                 : "memory");
    return piece;
}

// Prefetches into L2.
INLINE void prefetch(const void *from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

INLINE void prefetch_line(const void *from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from) : "memory"); }

// Copies to shared memory that the thread does not wait for.
INLINE void copy_16(u32 to, const void *from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
INLINE void copy_16_or_zeros(u32 to, const void *from, bool copies) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(copies ? 16 : 0)
                 : "memory");
}
INLINE void copy_4(u32 to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
INLINE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A TMA copy of a box of a map with five dimensions, placed by the first, the last and the second.
INLINE void copy_box(u32 to, const TensorMap &map, int first, int last, Barrier &barrier, int second = 0) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %5, 0, 0, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(first), "r"(last), "r"(address(&barrier)), "r"(second)
                 : "memory");
}

// The same for what is read once. It is the first to leave L2, and so spares the small things that every layer needs.
INLINE void copy_box_once(u32 to, const TensorMap &map, int first, int last, Barrier &barrier) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
                 "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, 0, 0, 0, %3}], [%4], policy; }" ::"r"(to),
                 "l"(&map), "r"(first), "r"(last), "r"(address(&barrier))
                 : "memory");
}

// After ordinary writes to shared memory, and before the barrier that lets a wgmma or TMA at it.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Blocks of 8 x 16 bytes between shared memory and an MMA's layout. Lane 8 * i + r names row r of block i.
INLINE void load_blocks(u32 (&to)[4], u32 from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
}
INLINE void load_blocks_transposed(u32 (&to)[4], u32 from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from)
                 : "memory");
}
INLINE void store_blocks_transposed(u32 to, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a), "r"(b),
                 "r"(c), "r"(d)
                 : "memory");
}

// A tile's address as a wgmma takes it. Adding n moves its start by 16 * n bytes.
INLINE u32 operand(const void *tile) { return address(tile) / 16 % 16384; }
INLINE u64 described(u32 operand) {
    u64 descriptor; // swizzled, with 1,024 bytes from each 8 rows to the next
    asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(descriptor) : "r"(operand));
    return descriptor;
}

// Keeps the compiler from moving a use of `sums` across this point, since wgmmas write them in the background.
template <int SIZE> INLINE void pin(float (&sums)[SIZE]) {
    UNROLL
    for (int i = 0; i < SIZE; i++) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int SIZE> INLINE void pin(u32 (&pairs)[SIZE]) {
    UNROLL
    for (int i = 0; i < SIZE; i++) asm volatile("" : "+r"(pairs[i])::"memory");
}
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int LEFT> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// clang-format off
// An instruction names its operands by number: 8 to 64 sums, and then the others.
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_24(i) SUMS_16(i), SUMS_8(i + 16)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_40(i) SUMS_32(i), SUMS_8(i + 32)
#define SUMS_48(i) SUMS_32(i), SUMS_16(i + 32)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_16 FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_24 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_40 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FIRST_48 FIRST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_64 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(size, kind, tiles, adds_at, options)                                                                   \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " adds_at ", 0; wgmma.mma_async.sync.aligned." kind             \
                 " {" FIRST_##size "}, " tiles ", adds, 1, 1" options "; }"                                            \
                 : SUMS_##size(0) : "l"(described(left)), "l"(described(right)), "r"(u32(adds)))

// sums = left right^T over 32 bytes of each row, plus what they held if `adds`.
// If TRANSPOSED, `left` is 16 whole rows of a tile, and they are the depth.
#define DEFINE_WGMMA(size, shape, tiles, adds_at)                                                                          \
    INLINE void wgmma_fp8(float (&sums)[size], u32 left, u32 right, bool adds) {                                     \
        WGMMA(size, shape "k32.f32.e4m3.e4m3", tiles, adds_at, "");                                                  \
    }                                                                                                                  \
    INLINE void wgmma_fp16(float (&sums)[size], u32 left, u32 right, bool adds) {                                    \
        WGMMA(size, shape "k16.f32.f16.f16", tiles, adds_at, ", 0, 0");                                              \
    }                                                                                                                  \
    template <bool TRANSPOSED> INLINE void wgmma_bf16(float (&sums)[size], u32 left, u32 right, bool adds) {         \
        if (TRANSPOSED) WGMMA(size, shape "k16.f32.bf16.bf16", tiles, adds_at, ", 1, 0");                            \
        else WGMMA(size, shape "k16.f32.bf16.bf16", tiles, adds_at, ", 0, 0");                                       \
    }
DEFINE_WGMMA(8, "m64n16", "%8, %9", "%10")
DEFINE_WGMMA(16, "m64n32", "%16, %17", "%18")
DEFINE_WGMMA(24, "m64n48", "%24, %25", "%26")
DEFINE_WGMMA(32, "m64n64", "%32, %33", "%34")
DEFINE_WGMMA(40, "m64n80", "%40, %41", "%42")
DEFINE_WGMMA(64, "m64n128", "%64, %65", "%66")

// sums += left right, where `left` is laid out as 16 columns of sums are, in pairs. `right` is 16 whole rows of one tile
// for the first 64 columns, and of another for any more.
#define WIDE_WGMMA(size, kind, operands)                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned." kind " {" FIRST_##size "}, " operands ", 1, 1, 1, 1;"                 \
                 : SUMS_##size(0)                                                                                      \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]),                                             \
                   "l"(described(right + (bytes_apart / 16 << 16))))
#define DEFINE_WIDE_WGMMA(size, shape, operands)                                                                       \
    INLINE void wgmma_from_registers(float (&sums)[size], const u32 *left, u32 right, int bytes_apart) {               \
        WIDE_WGMMA(size, shape "k16.f32.bf16.bf16", operands);                                                         \
    }                                                                                                                  \
    INLINE void wgmma_fp16_from_registers(float (&sums)[size], const u32 *left, u32 right, int bytes_apart) {          \
        WIDE_WGMMA(size, shape "k16.f32.f16.f16", operands);                                                           \
    }
DEFINE_WIDE_WGMMA(32, "m64n64", "{%32, %33, %34, %35}, %36")
DEFINE_WIDE_WGMMA(64, "m64n128", "{%64, %65, %66, %67}, %68")

// The same in bf16, with `right` as `wgmma_bf16` takes it. There is a form for each number of sums.
#define DEFINE_WGMMA_FROM_REGISTERS(size, shape, operands)                                                             \
    INLINE void wgmma_from_registers(float (&sums)[size], const u32 (&left)[4], u32 right) {                           \
        asm volatile("wgmma.mma_async.sync.aligned." shape "k16.f32.bf16.bf16 {" FIRST_##size "}, " operands           \
                     ", 1, 1, 1, 0;"                                                                                   \
                     : SUMS_##size(0) : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(described(right))); \
    }
DEFINE_WGMMA_FROM_REGISTERS(16, "m64n32", "{%16, %17, %18, %19}, %20")
DEFINE_WGMMA_FROM_REGISTERS(24, "m64n48", "{%24, %25, %26, %27}, %28")
DEFINE_WGMMA_FROM_REGISTERS(32, "m64n64", "{%32, %33, %34, %35}, %36")
DEFINE_WGMMA_FROM_REGISTERS(48, "m64n96", "{%48, %49, %50, %51}, %52")
DEFINE_WGMMA_FROM_REGISTERS(64, "m64n128", "{%64, %65, %66, %67}, %68")

// An MMA for one warp: sums [16, 8] += left [16, 32 bytes] right [8, 32 bytes]^T, all in registers.
#define DEFINE_MMA(name, kind)                                                                                      \
    INLINE void name(float (&sums)[4], const u32 (&left)[4], u32 right_0, u32 right_1) {                              \
        asm("mma.sync.aligned." kind ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
            : SUMS_4(0) : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_0), "r"(right_1));        \
    }
DEFINE_MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16")
DEFINE_MMA(mma_fp16, "m16n8k16.row.col.f32.f16.f16")
DEFINE_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32")
// clang-format on
