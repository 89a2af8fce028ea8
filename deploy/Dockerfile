# From the repository's root:
#   docker build -f deploy/Dockerfile -t hilt .
#   docker build -f deploy/Dockerfile -t hilt:cuda --build-arg BACKEND=cuda .
ARG BACKEND=cpu

FROM rust:1.95-bookworm AS source
WORKDIR /src
COPY . .

FROM source AS build-cpu
RUN cargo build --locked --release --package hilt-serve

FROM source AS build-cuda
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip
RUN cargo xtask cuda setup && cargo build --locked --release --package hilt-serve --features cuda
RUN pip install --no-deps --target /nccl nvidia-nccl-cu13==2.32.7

FROM build-${BACKEND} AS build
RUN strip target/release/hilt

FROM debian:bookworm-slim AS runtime-cpu
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data --create-home hilt

# The kernels are in the binary, and NVIDIA's container runtime mounts the driver, so no CUDA image is needed.
FROM runtime-cpu AS runtime-cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# It is loaded only for a model on several GPUs.
COPY --from=build-cuda /nccl/nvidia/nccl/lib/libnccl.so.2 /opt/nccl/
# The first is where some clusters mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/opt/nccl

FROM runtime-${BACKEND}
COPY --from=build /src/target/release/hilt /usr/local/bin/hilt
USER 10001
# Models, the default store and the driver's compiled kernels all go here.
ENV HOME=/data HF_HOME=/data/huggingface
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["hilt"]
CMD ["serve", "--host", "0.0.0.0"]
