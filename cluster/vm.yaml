# Ray's VM launcher, on AWS, with nodes for configs/keye.yaml or configs/parse.yaml. See docs/deployment.md.
cluster_name: triptych
auth_mode: token
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-2
  # Idle nodes are stopped and not deleted, so they keep the image and the weights.
  cache_stopped_nodes: true
auth:
  ssh_user: ubuntu

docker:
  image: registry.example/triptych:0.1.0
  container_name: triptych
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /home/ubuntu/huggingface:/var/cache/huggingface
  head_run_options:
    - --volume /home/ubuntu/triptych:/var/lib/triptych

head_node_type: head
available_node_types:
  head:
    # Only the ingress and the cache run here.
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.2xlarge
      <<: &machine
        # Ubuntu with Docker, NVIDIA's container toolkit and a driver for CUDA 13. Ray's default is too old.
        ImageId: ami-REPLACE
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3}
  media:
    min_workers: 1
    max_workers: 4
    resources: {CPU: 4}
    node_config:
      InstanceType: m7i.xlarge
      <<: *machine
  # GPU nodes offer Ray fewer CPUs than a media replica asks for. That does not limit what their stages use.
  small:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 2, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      InstanceType: g6.2xlarge
      <<: *machine
  large:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 2, GPU: 1, "accelerator_type:H100": 1}
    node_config:
      InstanceType: p5.4xlarge
      <<: *machine

# Your own file, with TRIPTYCH_API_KEY=... and perhaps HF_TOKEN=...
file_mounts:
  ~/.triptych.env: ~/.triptych.env

initialization_commands:
  - mkdir -p /home/ubuntu/huggingface /home/ubuntu/triptych
# The image has everything. Left out, these would default to installing Ray's nightly build and boto3.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    set -a && . ~/.triptych.env && set +a &&
    ray start --head --port=6379 --metrics-export-port=8080 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    set -a && . ~/.triptych.env && set +a &&
    ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080
