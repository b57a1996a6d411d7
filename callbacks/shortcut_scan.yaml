trainer:
  callbacks:
    - class_path: lightning_xai.ShortcutScan
      init_args:
        window: 4
        count: 64
        peaks: true
