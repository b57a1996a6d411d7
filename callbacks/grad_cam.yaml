trainer:
  callbacks:
    - class_path: lightning_xai.GradCAM
      init_args:
        variant: auto
        samples: all
