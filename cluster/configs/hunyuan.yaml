# HunyuanImage-3 on H100s, four of one node to a replica.
# Its licence excludes the European Union, the United Kingdom and South Korea.
http_options: {host: 0.0.0.0, port: 8000}  # This needs TRIPTYCH_API_KEY.
applications:
  - name: triptych
    import_path: graphs.app:build
    autoscaling_policy: {policy_function: cluster.autoscaling:policy}
    deployments:
      # GPU nodes offer Ray fewer CPUs than this, so media runs on the CPU nodes, and adds to them.
      - {name: media, ray_actor_options: {num_cpus: 4}}
      # Only the head mounts TRIPTYCH_HOME, so every ingress replica runs there.
      - {name: ingress, ray_actor_options: {num_cpus: 0, resources: {"node:__internal_head__": 0.001}}}
    args:
      pools:
        large: {accelerator: H100, gpus: 8}
      models:
        image:
          source: tencent/HunyuanImage-3.0-Instruct
          # All four stages share one copy of the weights, which take 170 GB.
          diffusion: {gpus: 4, tensor_parallel: 4, max_replicas: 2}
      limits: {max_requests: 32}  # Four batches of 4 for each replica.
