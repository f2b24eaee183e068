# For the Prometheus operator. Each pod exports the metrics of its own replicas.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: triptych
  labels:
    release: prometheus  # What your Prometheus's podMonitorSelector asks for.
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: triptych}
  podMetricsEndpoints:
    # KubeRay gives every Ray container a port of this name.
    - {port: metrics, interval: 15s}
