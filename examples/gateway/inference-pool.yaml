# For a gateway that takes only an InferencePool. It selects the routers of the resource qwen. See docs/gateway.md.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: qwen
spec:
  selector: {matchLabels: {kvpush.io/instance: qwen, kvpush.io/role: router}}
  targetPorts: [{number: 8000}]
  endpointPickerRef: {name: your-picker, port: {number: 9002}, failureMode: FailOpen}
