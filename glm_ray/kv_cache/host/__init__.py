"""The host cache, in which prefixes outlast their time on the GPU.

On rank 0, `tier.py` decides what is copied and `pool.py` what is kept. On every rank, `copier.py` makes the copies, to
and from the memory of `shared_memory.py`.
"""
