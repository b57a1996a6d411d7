trainer:
  callbacks:
    - class_path: lightning_xai.Occlusion
      init_args:
        window: [2, 4]
        baseline: [0.0, blur]
        every_n_epochs: 5
