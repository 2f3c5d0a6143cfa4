# The service on port 8000 of the host's loopback, with its registry in a volume, and a watched folder:
#
#   export ONNX_INGEST_TOKEN=$(openssl rand -hex 24)
#   INBOX=/data/exports docker compose -f docker/compose.yaml up --build
#
# It runs as user 10001, who must be able to read INBOX. To run its jobs on Dask workers:
#
#   SCHEDULER=tcp://scheduler:8786 docker compose -f docker/compose.yaml --profile dask up --build
name: onnx-ingest

x-common: &common
  image: onnx-ingest
  pull_policy: never
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - registry:/data/registry
    # The watched folder: the named volume, or INBOX=/a/folder/of/the/host.
    - ${INBOX:-inbox}:/data/inbox

x-dask: &dask
  <<: *common
  profiles: [dask]
  entrypoint: [dask]
  # Dask runs any code that it is sent, so its network has no way in or out.
  networks: [cluster]
  healthcheck: { disable: true }

services:
  service:
    <<: *common
    build: { context: .., dockerfile: docker/Dockerfile }
    command: [serve, --watch, /data/inbox]
    environment:
      ONNX_INGEST_TOKEN: ${ONNX_INGEST_TOKEN:?set a token, such as the output of openssl rand -hex 24}
      # With the profile `dask`: SCHEDULER=tcp://scheduler:8786
      ONNX_INGEST_SCHEDULER: ${SCHEDULER:-}
    ports: ["127.0.0.1:8000:8000"]
    networks: [default, cluster]
    stop_grace_period: 20s
    healthcheck: { interval: 15s, retries: 3 } # with the image's test, which asks /healthz

  scheduler:
    <<: *dask
    command: [scheduler, --port, "8786", --no-dashboard]

  worker:
    <<: *dask
    command: [worker, "tcp://scheduler:8786", --nthreads, "2", --no-dashboard]
    depends_on: [scheduler]
    deploy: { replicas: 2 }

networks:
  cluster: { internal: true }

volumes:
  registry:
  inbox:
