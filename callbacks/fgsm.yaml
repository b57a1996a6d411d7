trainer:
  callbacks:
    - class_path: lightning_xai.FGSM
      init_args:
        epsilons: [0.007843, 0.03137]
