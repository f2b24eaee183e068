# The default graph. It runs on a laptop's CPU, and uses a GPU if there is one. Every key is in docs/configuration.md.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: triptych
    import_path: graphs.app:build
    autoscaling_policy: {policy_function: cluster.autoscaling:policy}
    args:
      pools: {}
      models:
        # With `together`, a model is one process. Without it, its encoder and its decoder scale apart.
        vision:
          source: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
          placement: together
        # It starts, and downloads 0.5 GB, when a request first needs it. Set min_replicas to 1 to keep it running.
        parse:
          source: ibm-granite/granite-docling-258M
          placement: together
          decoder: {min_replicas: 0}
        # Apache-2.0. Its first request downloads 16 GB, and it needs as much memory.
        image:
          source: black-forest-labs/FLUX.2-klein-4B
          dtype: bfloat16
          diffusion: {min_replicas: 0, num_inference_steps: 4, guidance_scale: 1, cpu_offload: auto}
