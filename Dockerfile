# The image of every step on Kubeflow and Vertex, and of Beam's workers.
#
#   docker build -t IMAGE .
#   docker build -t IMAGE --build-arg EXTRAS=[gpu] .
FROM apache/beam_python3.13_sdk:2.79.0 AS beam

FROM debian:13-slim
ARG EXTRAS=""
COPY . /opt/bertline-source
RUN /opt/bertline-source/scripts/install-image "$EXTRAS"

# Dataflow and Flink start a worker through Beam's own entry point; the orchestrators name theirs.
COPY --from=beam /opt/apache/beam /opt/apache/beam
ENV PATH=/opt/bertline/bin:$PATH LANG=C.UTF-8 HOME=/home/bertline TF_ENABLE_ONEDNN_OPTS=1 \
    RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000
WORKDIR /home/bertline
ENTRYPOINT ["/opt/apache/beam/boot"]
