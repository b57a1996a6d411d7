trainer:
  callbacks:
    - class_path: lightning_xai.LIME
      init_args:
        masker:
          class_path: lightning_xai.ImageMasker
          init_args: {count: 16}
        num_samples: 200
        every_n_epochs: 5
