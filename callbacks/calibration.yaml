trainer:
  callbacks:
    - class_path: lightning_xai.Calibration
      init_args:
        by: [camera]
        n_bins: 15
