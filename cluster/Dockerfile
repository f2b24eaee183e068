# One image for the head and all workers. From the repository's root:
#   docker build --file cluster/Dockerfile --tag registry.example/triptych:0.1.0 .

# The devel variant has nvcc, with which vLLM compiles kernels as it starts. Its CUDA is the one in constraints.txt.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Triton needs a C compiler and Python's headers, KubeRay's probes wget, and the VM launcher ssh and rsync.
# Ubuntu withdraws superseded packages, so they cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        build-essential ca-certificates openssh-client python3-dev python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /opt/triptych

# The dependencies have a layer of their own. On AWS, Ray's autoscaler needs boto3.
COPY pyproject.toml constraints.txt ./
# hadolint ignore=DL3013
RUN pip install --no-cache-dir uv \
    && uv pip install --python /opt/venv --no-cache --compile-bytecode --constraint constraints.txt \
        --requirement pyproject.toml --extra vllm boto3

COPY . .
# The folders must be the user's before volumes and Ray's token are mounted in them.
RUN uv pip install --python /opt/venv --no-cache --no-deps --editable . \
    && python -m compileall -q . \
    && install --directory --owner 1000 --group 1000 /var/lib/triptych /var/cache/huggingface /home/ubuntu/.ray

# Ray's VM launcher reads HOME from the image.
ENV HOME=/home/ubuntu \
    HF_HOME=/var/cache/huggingface \
    TRIPTYCH_HOME=/var/lib/triptych \
    RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=deployments.proxy.middleware.install \
    RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S=0.5 \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1
USER 1000:1000
CMD ["triptych", "serve", "--host", "0.0.0.0"]
