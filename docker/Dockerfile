# From the repository's root: docker build -f docker/Dockerfile -t shardwell:0.3.0 .
# The base needs python3 (3.11 or later) with venv, glibc and libstdc++.
ARG BASE=python:3.11-slim-bookworm

# hadolint ignore=DL3006
FROM ${BASE} AS runtime
# Kernels are compiled for any CPU of this architecture, not for the one that builds the image.
ENV PATH=/opt/shardwell/bin:$PATH \
    NUMBA_CPU_NAME=generic \
    NUMBA_CACHE_LOCATOR_CLASSES=shardwell.runtime.jit.BakedCache

FROM runtime AS build
COPY pyproject.toml README.md /source/
COPY client /source/client
COPY app /source/app
# hadolint ignore=DL3013
RUN python3 -m venv /opt/shardwell \
    && pip install --no-cache-dir "/source[s3,k8s]" \
    && python -c "import shardwell.data, shardwell_server.http.server; shardwell.runtime.jit.warm_kernels()"

FROM runtime
COPY --from=build /opt/shardwell /opt/shardwell
# Slim images drop the standard library's bytecode, and a read-only one could never write it.
RUN python -m compileall -q -x '/(test|tests|site-packages)/' \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && install -d -o 10001 -g 10001 /checkpoints /data
# On this address, `serve` starts only with --tokens or --no-auth.
ENV SHARDWELL_HOST=:: \
    SHARDWELL_DATA_DIR=/data
VOLUME ["/data", "/checkpoints"]
WORKDIR /
USER 10001:10001
EXPOSE 8470
ENTRYPOINT ["shardwell"]
CMD ["serve"]
