trainer:
  callbacks:
    - class_path: lightning_xai.PairedErrors
      init_args:
        reference: best
