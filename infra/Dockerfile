# One image for every command. From the top of the checkout:
#   docker build -f infra/Dockerfile -t farflung .
#   docker build -f infra/Dockerfile -t farflung:cuda --build-arg DEVICE=cuda .
ARG BASE=mambaorg/micromamba:2.3.3-debian12-slim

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

FROM ${BASE}
USER root
RUN useradd --uid 10001 --create-home farflung && install -d -o farflung /var/lib/farflung
COPY --from=build /opt/farflung /opt/farflung
COPY infra/compose /app/infra/compose
ENV PATH=/opt/farflung/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
USER 10001
ENTRYPOINT []
CMD ["farflung", "--help"]
