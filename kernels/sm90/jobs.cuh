// How the fetching warps of the persistent GEMMs go through a block's jobs. It follows their `Shared`.

// Calls `start` for each job, and what that returns for each of its steps, when there is room.
template <class Steps, class Start> INLINE void fill_stages(Shared &s, const Steps &steps, Start start) {
    for (u32 job_turn = 0, turn = 0;; job_turn++) {
        s.job_ring.wait_until_filled(job_turn);
        const Job &job = s.jobs[job_turn % JOBS];
        int count = __shfl_sync(ALL_LANES, job.count, 0);
        if (!count) return finish_copies();
        auto fill = start(job, count);
        s.job_ring.release(job_turn);
        _Pragma("unroll 1")
        for (Steps step = 0; step < steps; step++, turn++) fill(step, turn % STAGES, s.stage_ring.wait_for_room(turn));
    }
}
