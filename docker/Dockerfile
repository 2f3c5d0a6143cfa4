# From the repository's root: docker build -f docker/Dockerfile -t onnx-ingest .
FROM python:3.11-slim AS build
ARG EXTRAS=serve,remote,cluster,check
COPY . /src
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir "/src[$EXTRAS]"

FROM python:3.11-slim
# A new named volume takes its owner from these folders.
RUN useradd --uid 10001 --create-home ingest && install -d -o ingest -g ingest /data/registry /data/inbox
COPY --from=build /opt/venv /opt/venv
# Beyond loopback, the service starts only if ONNX_INGEST_TOKEN is set.
ENV PATH=/opt/venv/bin:$PATH \
    ONNX_INGEST_REGISTRY=/data/registry \
    ONNX_INGEST_SERVICE_HOST=0.0.0.0 \
    ONNX_INGEST_LOG_FORMAT=json
USER 10001
WORKDIR /home/ingest
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.getenv('ONNX_INGEST_SERVICE_PORT', 8000))); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["onnx-ingest"]
# Kubernetes may put a Service's address in the place of ONNX_INGEST_SERVICE_HOST.
CMD ["serve", "--host", "0.0.0.0"]
