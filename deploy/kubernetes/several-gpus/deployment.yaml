# A replica with four GPUs. Apply it in place of the Deployment in ../deployment.yaml, whose ConfigMap, Secret and Service it needs.
# The Secret also needs `hf-token`, for a gated model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hilt
spec:
  progressDeadlineSeconds: 3900
  # A spare set of four GPUs is rare, so an old replica stops before its replacement starts.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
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
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: hilt
          # Push the CUDA image that deploy/Dockerfile builds, and name it here.
          image: hilt:cuda
          args:
            - serve
            - meta-llama/Llama-3.3-70B-Instruct
            - --backend=cuda
            - --tp_size=4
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
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hilt, key: hf-token}
            # With this, NCCL says why a call has failed.
            - {name: NCCL_DEBUG, value: WARN}
          ports:
            - {name: http, containerPort: 8000}
          # Each GPU has a thread, and NCCL adds threads of its own. The weights need 141 GB of storage.
          resources:
            limits: {cpu: "16", memory: 32Gi, ephemeral-storage: 200Gi, nvidia.com/gpu: 4}
          # An hour to download and load the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 3
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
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
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: hilt}
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        # NCCL goes through shared memory between GPUs that have no direct link, and a container has only 64 MiB by default.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
