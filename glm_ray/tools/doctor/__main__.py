"""A child process of `glm-ray doctor`.

Its arguments are `software cuda|cpu`, `kernels GPU`, or `LINK RANK RANKS FOLDER` with a link that links.py names.
"""

import os
import sys

match sys.argv[1:]:
    case ["software", device]:
        from glm_ray.tools.doctor.software import check_software

        check_software(on_gpus=device == "cuda")
    case ["kernels", gpu]:
        from glm_ray.tools.doctor.kernels import check_kernels

        check_kernels(int(gpu))
    case [link, rank, ranks, folder]:
        from glm_ray.tools.doctor.links import check_link

        check_link(link, int(rank), int(ranks), folder)
os._exit(0)  # NCCL and UCX can hang as the interpreter shuts down
