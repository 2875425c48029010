// How the GEMMs for few tokens find their routes. It follows instructions.cuh.

// There is a block for each route, so nothing need sort them first. Of one expert's routes, the block of every ROWS-th
// takes its own and the next ROWS - 1. Returns the expert and the number of routes, which is 0 for the other blocks.
// Each warp calls it.
INLINE int2 take_routes(const int *expert_ids, int num_routes, int (&routes)[ROWS]) {
    constexpr int LOADS = MAX_ROUTES / 32 + 1;
    int lane = threadIdx.x % 32, block_route = blockIdx.y, expert = __ldcg(expert_ids + block_route), before = 0,
        count = 0;
    bool is_alike[LOADS];
    UNROLL
    for (int i = 0; i < LOADS; i++)
        is_alike[i] =
            (__ldcg(expert_ids + min(32 * i + lane, num_routes - 1)) == expert) & (32 * i + lane < num_routes);
    UNROLL
    for (int i = 0; i < LOADS; i++) {
        int route = 32 * i + lane;
        u32 later = __ballot_sync(ALL_LANES, is_alike[i] && route >= block_route);
        int place = count + __popc(later & (1u << lane) - 1);
        if (later >> lane & 1 && place < ROWS) routes[place] = route;
        before += __popc(__ballot_sync(ALL_LANES, is_alike[i] && route < block_route)), count += __popc(later);
    }
    __syncwarp();
    return {expert, before % ROWS ? 0 : min(count, ROWS)};
}
