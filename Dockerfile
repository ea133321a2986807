# torch's wheels bring CUDA and NCCL with them, so the base needs neither.
FROM python:3.12.11-slim-bookworm

# Triton builds its launchers with a C compiler. NCCL loads libibverbs and the network cards'
# providers when it starts, and without them quietly falls back to TCP.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

# The versions that have been run on a GPU.
RUN pip install --no-cache-dir torch==2.11.0 triton==3.6.0
COPY pyproject.toml README.md /src/
COPY finback /src/finback
RUN pip install --no-cache-dir /src

RUN useradd --uid 1000 --create-home finback \
    && install --directory --owner finback /weights /kernels
USER 1000
ENV HF_HOME=/weights TRITON_CACHE_DIR=/kernels NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME ["/weights", "/kernels"]
EXPOSE 30000

HEALTHCHECK --start-period=30m --interval=15s --timeout=10s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:30000/health')"]
# With no shell in between, the server itself gets Docker's signals.
ENTRYPOINT ["finback", "serve", "--host", "0.0.0.0"]
