trainer:
  callbacks:
    - class_path: lightning_xai.Defaults
      init_args:
        probes: 32
