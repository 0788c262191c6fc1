# Untested: this image has not been built. It serves alone, or as any node of a Ray cluster (docs/reference/scaling.md).
#
#   docker build -t impasto .
#   docker run --gpus all --shm-size 8g -p 30000:30000 -e IMPASTO_API_KEY -v impasto:/data impasto \
#       impasto serve demo --host 0.0.0.0

# torch's wheels bring the CUDA libraries, and the container runtime brings the driver.
FROM python:3.12-slim

# The speed mode needs a compiler, and KubeRay's probes need wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

# KubeRay's probes and autoscaler also need the parts of Ray that Impasto does not.
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY src /src/src
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[ray]" "ray[default]"

RUN useradd --create-home --uid 1000 impasto && install -d -o impasto /data
USER 1000
WORKDIR /home/impasto
ENV HF_HOME=/data/huggingface XDG_CACHE_HOME=/data/cache XDG_STATE_HOME=/data/state RAY_USAGE_STATS_ENABLED=0
EXPOSE 30000
CMD ["impasto", "serve", "demo", "--host", "0.0.0.0"]
