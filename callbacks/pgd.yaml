trainer:
  callbacks:
    - class_path: lightning_xai.PGD
      init_args:
        epsilons: [0.007843]
        steps: 10
        norm: l2
