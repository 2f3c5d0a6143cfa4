# Three replicas of the service on one bucket, at http://onnx-ingest:8000. Fill in your image and bucket, and then:
#
#   docker build -f docker/Dockerfile -t registry.example/onnx-ingest . && docker push registry.example/onnx-ingest
#   kubectl create secret generic onnx-ingest \
#     --from-literal ONNX_INGEST_TOKEN=$(openssl rand -hex 24) \
#     --from-literal CI_TOKEN=$(openssl rand -hex 24) --from-literal INFERENCE_TOKEN=$(openssl rand -hex 24) \
#     --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=... --from-literal AWS_REGION=...
#   kubectl apply -f docker/kubernetes.yaml
#
# After you change the configuration, run `kubectl rollout restart deployment/onnx-ingest`.
# Each pod's volume must hold `cache_bytes` and `queue` times `upload_bytes`, so change the four together.
apiVersion: v1
kind: ConfigMap
metadata:
  name: onnx-ingest
data:
  service.toml: |
    registry = "s3://my-models/registry"
    cache_dir = "/scratch/cache"
    cache_bytes = 20_000_000_000
    jobs = 2

    [limits]
    memory_bytes = 3_000_000_000  # for each job, so that a bad model fails before the pod does

    [policy]
    keep_signature = true

    [service]
    queue = 8  # /scratch must hold this many uploads beside the cache
    upload_bytes = 10_000_000_000

    [[service.tokens]]
    name = "ci"
    role = "write"
    env = "CI_TOKEN"

    [[service.tokens]]
    name = "inference"
    role = "read"
    env = "INFERENCE_TOKEN"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onnx-ingest
spec:
  replicas: 3
  selector:
    matchLabels: { app.kubernetes.io/name: onnx-ingest }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: onnx-ingest }
    spec:
      # The Service's links would replace ONNX_INGEST_SERVICE_HOST and _PORT. onnx-ingest ignores such values,
      # but the image's own are then lost. In a manifest of your own, keep this line or pass --host and --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: onnx-ingest }
      containers:
        - name: service
          image: registry.example/onnx-ingest:latest
          args: [serve, --config, /config/service.toml, --host, 0.0.0.0, --port, "8000"]
          env:
            - { name: ONNX_INGEST_REGISTRY, value: "" } # the image's own would beat the file's
            - { name: TMPDIR, value: /scratch }
          envFrom:
            - secretRef: { name: onnx-ingest }
          ports:
            - { name: http, containerPort: 8000 }
          # /readyz needs a token, which a probe cannot take from a Secret.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 12
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] } # until the load balancer has stopped sending requests
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
            - { name: scratch, mountPath: /scratch }
      volumes:
        - name: config
          configMap: { name: onnx-ingest }
        - name: scratch
          ephemeral: # a volume of the default storage class, which is deleted with the pod
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  requests: { storage: 110Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: onnx-ingest
spec:
  selector: { app.kubernetes.io/name: onnx-ingest }
  sessionAffinity: ClientIP # for the page, whose list of jobs is that of one replica
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: onnx-ingest
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: onnx-ingest }
