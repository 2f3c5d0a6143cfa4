# A model server whose model follows an alias, for Kubernetes 1.29 or later. Fill in both images and your REF.
# It reads from the service of kubernetes.yaml, with the token INFERENCE_TOKEN.
# To pick up a promotion, the server must load its model again when the target of /models/ranker changes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ranker
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: ranker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: ranker }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: follow
          image: registry.example/onnx-ingest:latest
          restartPolicy: Always # this makes it a sidecar, which runs for as long as the pod does
          args: [follow, team/ranker@prod, /models/ranker, --original, --json]
          env:
            - { name: ONNX_INGEST_REGISTRY, value: "http://onnx-ingest:8000" }
            - name: ONNX_INGEST_TOKEN
              valueFrom:
                secretKeyRef: { name: onnx-ingest, key: INFERENCE_TOKEN }
            - { name: ONNX_INGEST_CACHE_DIR, value: /cache }
            - { name: ONNX_INGEST_CACHE_BYTES, value: "4000000000" }
          startupProbe: # the server starts only once there is a model
            exec: { command: [test, -e, /models/ranker] }
            periodSeconds: 2
            failureThreshold: 900
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: cache, mountPath: /cache }
      containers:
        - name: server
          image: registry.example/your-server:latest
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true } # with no subPath, which would pin one folder
      volumes:
        - { name: models, emptyDir: {} }
        - { name: cache, emptyDir: {} }
