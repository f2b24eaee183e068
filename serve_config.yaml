# The default graph. It runs on a laptop's CPU, and uses a GPU if there is one. Every key is in docs/configuration.md.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: triptych
    import_path: graphs.app:build
    args:
      pools: {}
      models:
        vision:
          source: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
        parse:
          source: ibm-granite/granite-docling-258M
