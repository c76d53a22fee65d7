# docker build --target cpu --tag lockstep:cpu .
# docker build --target cuda --tag lockstep:cuda .
#
# Each builds the Debian package, which knows the libraries that it needs, and installs it on a
# bare system. The last one is the default.
ARG CUDA_VERSION=13.0.2
ARG DEBIAN_VERSION=12

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS build-cuda
WORKDIR /source
COPY launch/install-packages launch/packages.txt launch/
RUN echo file >more.txt && launch/install-packages launch/packages.txt more.txt
COPY . .
RUN --mount=type=cache,target=/root/.cache/ccache \
    launch/setup -DLOCKSTEP_CUDA=ON -DLOCKSTEP_CUDA_CHIPS=all \
    && cpack --config build/CPackConfig.cmake -B /packages

FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda
RUN --mount=from=build-cuda,source=/packages,target=/packages \
    apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends /packages/*.deb \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home lockstep \
    && install --directory --owner lockstep /home/lockstep/.cache
USER 10001
EXPOSE 8000
ENTRYPOINT ["lockstep"]
CMD ["--help"]

FROM debian:${DEBIAN_VERSION}-slim AS build-cpu
WORKDIR /source
COPY launch/install-packages launch/packages.txt launch/
RUN echo file >more.txt && launch/install-packages launch/packages.txt more.txt
COPY . .
RUN --mount=type=cache,target=/root/.cache/ccache \
    launch/setup -DLOCKSTEP_CUDA=OFF \
    && cpack --config build/CPackConfig.cmake -B /packages

FROM debian:${DEBIAN_VERSION}-slim AS cpu
RUN --mount=from=build-cpu,source=/packages,target=/packages \
    apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends /packages/*.deb \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home lockstep \
    && install --directory --owner lockstep /home/lockstep/.cache
USER 10001
EXPOSE 8000
ENTRYPOINT ["lockstep"]
CMD ["--help"]
