trainer:
  callbacks:
    - class_path: lightning_xai.SuspectLabels
      init_args:
        min_confidence: 0.9
