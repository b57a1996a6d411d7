trainer:
  callbacks:
    - class_path: lightning_xai.MapQuality
      init_args:
        methods: [saliency, grad_cam]
        every_n_epochs: 5
