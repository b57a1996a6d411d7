trainer:
  callbacks:
    - class_path: lightning_xai.Gate
      init_args:
        metric: recorder/val/accuracy
        min: 0.1
        after_epoch: 1
        patience: 2
