# The three examples, on small published models that run on a laptop's CPU. Each model sleeps until it is needed.
applications:
  - name: examples
    import_path: graphs.app:build
    autoscaling_policy: {policy_function: cluster.autoscaling:policy}
    args:
      models:
        parse:
          source: ibm-granite/granite-docling-258M
          placement: together
          decoder: &sleeps {min_replicas: 0}
        vision:
          source: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
          placement: together
          decoder: *sleeps
        chat: {source: HuggingFaceTB/SmolLM2-135M-Instruct, decoder: *sleeps}
        embed: {source: sentence-transformers/all-MiniLM-L6-v2, encoder: *sleeps}
        rerank: {source: cross-encoder/ms-marco-MiniLM-L6-v2, encoder: *sleeps}
        whisper: {source: openai/whisper-base, encoder: *sleeps, decoder: *sleeps}
      stages:
        search: {source: "library:Search", args: {index_file: index/results.jsonl}, min_replicas: 0}
        cuts: {source: "scenes:CutFinder", batch_size: 1, min_replicas: 0, max_replicas: 2}
      pipelines:
        index: library:index
        ask: library:ask
        invoice: invoices:invoice
        scenes: scenes:scenes
