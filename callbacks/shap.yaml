trainer:
  callbacks:
    - class_path: lightning_xai.SHAP
      init_args:
        masker:
          class_path: lightning_xai.ImageMasker
          init_args: {count: 8}
        every_n_epochs: 5
