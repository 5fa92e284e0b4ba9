# One image for Ray's nodes, the job submitter and the MLflow server. From the checkout:
#   docker build -f infra/Dockerfile --build-arg CT2_COMMIT=$(git rev-parse HEAD) -t ct2:0.1.0 .
# torch's wheels bring CUDA with them, so the host needs only NVIDIA's container toolkit, and a
# driver for that CUDA version: 580 or later for CUDA 13.
FROM python:3.14-slim

# KubeRay's health probes use wget, and torch.compile a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends wget g++ \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml hatch_build.py README.md /src/
COPY ct2 /src/ct2
COPY pipelines /src/pipelines
ARG CT2_COMMIT
ARG RAY_VERSION=2.61.0
RUN pip install --no-cache-dir "/src[schedule]" "ray==$RAY_VERSION" psycopg2-binary && rm -rf /src

RUN useradd --create-home --uid 1000 ct2
USER 1000
WORKDIR /home/ct2
# With this file in its home, a Ray head does not probe the clouds' metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    MLFLOW_DISABLE_TELEMETRY=true \
    DAGSTER_DISABLE_TELEMETRY=1
# GKE mounts the NVIDIA driver here, and does not add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
CMD ["ct2", "--help"]
