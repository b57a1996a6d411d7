trainer:
  callbacks:
    - class_path: lightning_xai.Anchors
      init_args:
        masker:
          class_path: lightning_xai.ImageMasker
          init_args: {segments: grid, count: 4}
        threshold: 0.95
        every_n_epochs: 5
