trainer:
  callbacks:
    - class_path: lightning_xai.StrongAttack
      init_args:
        epsilons: [0.007843]
        subset: 500
