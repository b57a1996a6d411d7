trainer:
  callbacks:
    - class_path: lightning_xai.SmoothGrad
      init_args:
        num_samples: 10
