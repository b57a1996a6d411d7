trainer:
  callbacks:
    - class_path: lightning_xai.PrecisionRecall
      init_args:
        precision: 0.9
