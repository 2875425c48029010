// Sorts the routes [tokens * top_k] by expert, and cuts them into tiles: the counting sort of triton/experts.py.
//
// Each block counts all routes, and so needs no other block to place its own share. Atomics decide the order within an
// expert, which changes no result, since no row of a GEMM depends on its neighbours. Unused tiles come last.

#include "instructions.cuh"

struct Arguments {
    const int *expert_ids;
    int *routes, *tiles;
    int num_routes, num_tiles, tile_rows, share;
};

// There is a thread for each expert, or more.
extern "C" __global__ __launch_bounds__(THREADS) void pack(const __grid_constant__ Arguments a) {
    __shared__ int before[THREADS], from_here[THREADS], by_warp[THREADS / 32];
    int expert = threadIdx.x, first_route = a.share * blockIdx.x;
    before[expert] = from_here[expert] = 0;
    __syncthreads();
    pdl_wait();
    for (int start = threadIdx.x; start < a.num_routes; start += 16 * THREADS) {
        int ids[16];
        UNROLL
        for (int i = 0; i < 16; i++)
            ids[i] = start + i * THREADS < a.num_routes ? a.expert_ids[start + i * THREADS] : -1;
        UNROLL
        for (int i = 0; i < 16; i++)
            if (ids[i] >= 0) atomicAdd((start + i * THREADS < first_route ? before : from_here) + ids[i], 1);
    }
    __syncthreads();
    int count = before[expert] + from_here[expert], expert_tiles = (count + a.tile_rows - 1) / a.tile_rows;
    int first = running_sum(count, by_warp).x;
    before[expert] += first;
    int2 tiles_before = running_sum(expert_tiles, by_warp);
    for (int route = first_route + threadIdx.x; route < min(first_route + a.share, a.num_routes); route += THREADS)
        a.routes[atomicAdd(before + a.expert_ids[route], 1)] = route;

    auto write = [&](int tile, int3 entry) { reinterpret_cast<int3 *>(a.tiles)[tile] = entry; };
    for (int i = blockIdx.x; i < expert_tiles; i += gridDim.x)
        write(tiles_before.x + i, {expert, first + i * a.tile_rows, first + min(count, (i + 1) * a.tile_rows)});
    for (int tile = tiles_before.y + THREADS * blockIdx.x + threadIdx.x; tile < a.num_tiles;
         tile += THREADS * gridDim.x)
        write(tile, {});
}
