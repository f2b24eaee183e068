# Parses a bucket's documents on a cluster of its own, which is then deleted. See docs/deployment.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: triptych-parse
spec:
  entrypoint: >-
    triptych parse s3://my-bucket/documents --output s3://my-bucket/parsed
    --config /opt/triptych/cluster/configs/parse-job.yaml
  # Each try gets a new cluster, and goes on from what the output folder holds.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        metadata: &metadata
          labels: {app.kubernetes.io/part-of: triptych}
        spec:
          containers:
            - name: ray
              image: &image registry.example/triptych:0.1.0
              # The head writes the output, and any pod may read the inputs.
              envFrom: &secrets
                - secretRef: {name: triptych-job}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
    # The sizes are fixed: a job counts the cluster's CPUs and GPUs once, as it starts.
    workerGroupSpecs:
      - groupName: media
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {num-cpus: "8", num-gpus: "0"}
        template:
          metadata: *metadata
          spec:
            containers:
              - name: ray
                image: *image
                envFrom: *secrets
                resources:
                  requests: {cpu: "8", memory: 32Gi}
                  limits: {memory: 32Gi}
      - groupName: large
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams:
          num-cpus: "2"
          resources: '"{\"accelerator_type:H100\": 1}"'
        template:
          metadata: *metadata
          spec:
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                envFrom: *secrets
                resources:
                  requests: {cpu: "8", memory: 64Gi, ephemeral-storage: 10Gi}
                  limits: {memory: 64Gi, nvidia.com/gpu: "1"}
