trainer:
  callbacks:
    - class_path: lightning_xai.SliceFinder
      init_args:
        max_conditions: 3
        alpha: 0.05
