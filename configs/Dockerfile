# From the checkout's root: docker build -f configs/Dockerfile -t glm-ray .
# It starts only with an API key:
#   docker run --gpus all --shm-size 16g -v glm-ray-cache:/cache -p 8000:8000 -e GLM_RAY_API_KEY=your-key glm-ray
# Not run: this image has not been built.

# The devel image has nvcc, with which FlashInfer compiles. Its CUDA must be of torch's major version.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Triton compiles against Python's headers. KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv wget libibverbs1 librdmacm1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/glm-ray/bin:$PATH
COPY pyproject.toml README.md deploy.yaml /src/
COPY configs /src/configs
COPY glm_ray /src/glm_ray
COPY actors /src/actors
COPY kernels /src/kernels
# KubeRay starts Ray in a login shell, which may reset PATH.
RUN python3 -m venv /opt/glm-ray \
    && pip install --no-cache-dir "/src[gpu]" \
    && ln -s /opt/glm-ray/bin/ray /opt/glm-ray/bin/serve /opt/glm-ray/bin/glm-ray /usr/local/bin/

# Mount a volume at /cache to keep the weights and the compiled kernels between starts.
ENV HF_HOME=/cache/huggingface TRITON_HOME=/cache FLASHINFER_WORKSPACE_BASE=/cache
# For configs of your own too: Serve replaces a dead proxy in seconds, and leaves a busy one alone.
ENV RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S=1 RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S=16
COPY configs /configs
EXPOSE 8000
# `docker stop` lets the open requests finish. Give it time for them, as with `docker run --stop-timeout 600`.
CMD ["glm-ray", "serve", "/configs/glm-4.7-flash.yaml"]
