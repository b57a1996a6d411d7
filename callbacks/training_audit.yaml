trainer:
  callbacks:
    - class_path: lightning_xai.TrainingAudit
      init_args:
        every_n_epochs: 1
