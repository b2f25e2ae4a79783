# One image for every command. From the top of the checkout:
#   docker build -f infra/Dockerfile -t farflung .
#   docker build -f infra/Dockerfile -t farflung:cuda --build-arg DEVICE=cuda .
ARG BASE=mambaorg/micromamba:2.3.3-debian12-slim
ARG DEVICE=cpu

FROM ${BASE} AS build
USER root
ARG DEVICE=cpu
ARG TORCH_VERSION=2.13.0
# PyTorch comes before the sources, so that a change to them does not download it again.
COPY infra/install-torch.sh /source/
RUN sh /source/install-torch.sh /opt/farflung "$DEVICE" "$TORCH_VERSION"
# For the optional int4 kernels. The compiler stays in this stage.
RUN command -v cc || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev)
COPY pyproject.toml README.md LICENSE /source/
COPY pipeline /source/pipeline
COPY services /source/services
RUN /opt/farflung/bin/python -m pip install --no-cache-dir --quiet --root-user-action=ignore "/source[gcs]"

FROM ${BASE} AS cpu

FROM ${BASE} AS cuda
USER root
# torch.compile builds its launchers when it runs.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver in /usr/local/nvidia, and tells the loader nothing of it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility FARFLUNG_REQUIRE_GPU=1

FROM ${DEVICE}
USER root
RUN useradd --uid 10001 --create-home farflung
RUN install -d -o 10001 /app /var/lib/farflung
# The user owns Python, so that `pip install` in a derived image puts packages where any HOME finds them.
COPY --from=build --chown=10001 /opt/farflung /opt/farflung
COPY infra/compose /app/infra/compose
ENV PATH=/opt/farflung/bin:$PATH PYTHONUSERBASE=/opt/farflung PYTHONUNBUFFERED=1
WORKDIR /app
USER 10001
# As process 1, a program would lose the signals that come before it has a handler.
ENTRYPOINT ["tini", "--"]
CMD ["farflung", "--help"]
