trainer:
  callbacks:
    - class_path: lightning_xai.Interventions
      init_args:
        conditions:
          blur:
            class_path: lightning_xai.Blur
            init_args: {sigma: 1.0}
          jpeg:
            class_path: lightning_xai.JPEG
            init_args: {quality: 25}
