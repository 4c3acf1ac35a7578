# From the root of the checkout:
#
#   docker build -f examples/deploy/Dockerfile -t starling .
#   docker run --network host --user "$(id -u)" -v "$PWD:/job" starling \
#     starling node cluster.toml --name hub --resume
#
# There is no nvcc here, so LibTorch can use a GPU and Starling's own kernels stay on the CPU.

FROM debian:12

COPY . /opt/starling
WORKDIR /opt/starling
RUN PIP_NO_CACHE_DIR=1 tools/setup build \
 && CCACHE_DISABLE=1 .venv/bin/pip install --no-cache-dir . \
 && rm -rf build build-pip /var/lib/apt/lists/*

ENV PATH=/opt/starling/.venv/bin:$PATH
WORKDIR /job
CMD ["starling", "--help"]
