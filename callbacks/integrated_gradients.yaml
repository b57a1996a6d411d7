trainer:
  callbacks:
    - class_path: lightning_xai.IntegratedGradients
      init_args:
        baseline: 0.0
        steps: 20
