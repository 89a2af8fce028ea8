# It needs an adapter, such as prometheus-adapter, that serves this series through the custom metrics API.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: hilt
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: hilt}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: trtllm_num_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    # An empty queue does not show how much room there is, and a replica is slow to come back.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
