applications:
- args:
    models:
      colours:
        source: /FIXTURE/model
  import_path: graphs.app:build
  name: triptych
