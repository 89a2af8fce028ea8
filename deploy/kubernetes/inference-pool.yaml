# It needs the Gateway API Inference Extension's CRDs, and an endpoint picker behind the Service `hilt-picker`. By default
# that schedules by vllm:num_requests_waiting, vllm:num_requests_running and vllm:kv_cache_usage_perc.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: hilt
spec:
  selector:
    matchLabels: {app: hilt}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: hilt-picker
    port: {number: 9002}
    failureMode: FailOpen
