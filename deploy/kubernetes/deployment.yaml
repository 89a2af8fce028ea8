# It needs a Secret `hilt` with `store-url`, the postgres:// URL that the replicas share, and `store-password`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: hilt
data:
  config.yaml: |
    # Longer than the readiness probe takes to fail, and routers to hear of it.
    serve_drain_delay_s: 15
    serve_graceful_shutdown_timeout_s: 120
    health_config:
      probe_timeout_s: 30
    # The default is for a machine with more memory than this pod.
    limits_config:
      max_buffered_mib: 512
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hilt
spec:
  # The autoscaler sets the replicas.

  # Longer than the start-up probe allows.
  progressDeadlineSeconds: 2100
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: hilt}
  template:
    metadata:
      labels: {app: hilt}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /prometheus/metrics
    spec:
      # The delay and the timeout, and ten seconds for last errors, traces and records.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hilt
          # Push the image that deploy/Dockerfile builds, and name it here.
          image: hilt:latest
          args:
            - serve
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --config=/etc/hilt/config.yaml
            - --store=$(STORE_URL)
          env:
            - name: STORE_URL
              valueFrom:
                secretKeyRef: {name: hilt, key: store-url}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: hilt, key: store-password}
          ports:
            - {name: http, containerPort: 8000}
          # Threads and the KV pool follow these limits. For a GPU, use the CUDA image and add `nvidia.com/gpu: 1`.
          resources:
            limits: {cpu: "4", memory: 4Gi}
          # Half an hour to download and load the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          # Longer than probe_timeout_s, so that a failure comes with its cause.
          livenessProbe:
            httpGet: {path: /health_generate, port: http}
            periodSeconds: 40
            timeoutSeconds: 35
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/hilt}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: hilt}
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: hilt
spec:
  selector: {app: hilt}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hilt
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: hilt}
