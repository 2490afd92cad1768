# An image that only serves, without TFX or Beam.
#
#   docker build -t IMAGE --target serving .
FROM python:3.13-slim AS serving
COPY requirements/serving.txt /opt/bertline/
RUN pip install --no-cache-dir --no-deps -r /opt/bertline/serving.txt
COPY . /opt/bertline
RUN python -m compileall -q /opt/bertline
ENV PYTHONPATH=/opt/bertline
USER 1000:1000
EXPOSE 8501
ENTRYPOINT ["python", "-m", "commands.cli.main", "serve", "--host", "0.0.0.0"]
CMD ["/models"]

# The default image, of every step on Kubeflow and Vertex, and of Beam's workers.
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
