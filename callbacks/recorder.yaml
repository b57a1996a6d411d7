trainer:
  callbacks:
    - class_path: lightning_xai.Recorder
      init_args:
        inputs: image
        labels: label
        ids: name
        attributes: [camera]
        regions:
          corner: [0, 0, 4, 4]
        probes: 16
