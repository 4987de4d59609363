# docker build -t llamasrv .
# docker build -t llamasrv --build-arg BACKEND=cuda .
# docs/getting-started/install.md has the build arguments, and what py-spy needs (--cap-add SYS_PTRACE).
ARG BACKEND=cpu
ARG CUDA_VERSION=12.8.1

FROM ubuntu:24.04 AS cpu-tools

FROM ubuntu:24.04 AS cpu-runtime

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS cuda-tools
# The driver's library is there only at run time.
ENV BACKEND_FLAGS="-DGGML_CUDA=ON -DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined"

FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda-runtime

# hadolint ignore=DL3006
FROM ${BACKEND}-tools AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential ca-certificates git python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/llamasrv
WORKDIR /source
# The image must run on other processors than the one that builds it. On x86-64 this needs AVX2, and no more.
ARG CPU_FLAGS="-DGGML_NATIVE=OFF"
# llama.cpp has a layer of its own, so that a change to the code does not compile it again.
COPY llamasrv/install/pin.toml llamasrv/install/libraries_only.cmake ./
RUN CMAKE_ARGS="-DCMAKE_PROJECT_llama.cpp_INCLUDE=/source/libraries_only.cmake ${CPU_FLAGS} ${BACKEND_FLAGS:-}" \
    /opt/llamasrv/bin/pip install --no-cache-dir --no-deps \
    "llama-cpp-python==$(python3 -c 'import tomllib; print(tomllib.load(open("pin.toml", "rb"))["version"])')"
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY llamasrv llamasrv
RUN /opt/llamasrv/bin/pip install --no-cache-dir --constraint requirements.lock . \
    && /opt/llamasrv/bin/python -I -c "from llamasrv.native.runtime.precompile import precompile; precompile()"

# hadolint ignore=DL3006
FROM ${BACKEND}-runtime
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /cache llamasrv \
    && install --directory --owner 10001 --group 0 --mode 775 /cache
COPY --from=build /opt/llamasrv /opt/llamasrv
# Docker kills a container 10 seconds after SIGTERM, and ending what the drain leaves takes up to 4.
ENV PATH="/opt/llamasrv/bin:${PATH}" \
    HF_HOME=/cache/huggingface \
    LLAMASRV_CACHE_DIR=/cache/llamasrv \
    LLAMASRV_DRAIN_TIMEOUT=5 \
    LLAMASRV_HOST=0.0.0.0 \
    LLAMASRV_PORT=8000
USER 10001
WORKDIR /cache
VOLUME /cache
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --start-period=15m --timeout=10s CMD ["python3", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['LLAMASRV_PORT'])); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# Process 1 would ignore a SIGTERM that comes while the model loads.
ENTRYPOINT ["tini", "--", "llamasrv"]
CMD ["serve"]
