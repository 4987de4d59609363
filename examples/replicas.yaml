# serve run examples/replicas.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - import_path: llamasrv.ray:build
    route_prefix: /
    args:
      # The server's options. A replica reserves a CPU for each thread.
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      n_threads: 1
      n_ctx: 8192
      # Ray's own.
      num_replicas: auto
      autoscaling_config: {min_replicas: 1, max_replicas: 4}
