# Nemotron 3.5 Parse on H100s, for `triptych parse`.
applications:
  - name: triptych
    import_path: graphs.app:build
    args:
      pools:
        large: {accelerator: H100, gpus: 4}
      models:
        parse:
          source: nvidia/Nemotron-3.5-Parse
          # The stages take about as long for a page. Both fit at their maximum, because a job does not move GPUs.
          encoder: {gpus: 0.5, max_replicas: 4}
          decoder: {gpus: 0.5, max_replicas: 4, max_running: 192}
      # A job's media worker has one thread, and prepares about 8 pages a second. An H100 reads about 17.
      # Four workers for each GPU leave room for scans, which are slower to prepare.
      media: {max_replicas: 16}
