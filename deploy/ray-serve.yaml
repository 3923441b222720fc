# mmserve on Ray Serve, one replica a GPU: serve run deploy/ray-serve.yaml
proxy_location: EveryNode
http_options:
  host: 127.0.0.1 # 0.0.0.0 lets other machines in; set MMSERVE_API_KEY on every node first
  port: 30000
applications:
  - name: mmserve
    route_prefix: /
    import_path: mmserve.ray_serve:build
    args: # the flags of `mmserve serve`, in snake case
      model_path: HuggingFaceTB/SmolVLM-256M-Instruct
      image_decoders: 6 # or each replica would count all of the node's cores as its own
      drain_timeout: 60
    deployments:
      - name: mmserve
        ray_actor_options:
          num_gpus: 1
          num_cpus: 8
        max_queued_requests: 1024 # in each proxy, while every replica is full
        health_check_period_s: 5
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 48 # the measured rates are those of 64
          upscale_delay_s: 15
          downscale_delay_s: 600 # a replica takes long to start, and its caches are worth keeping
