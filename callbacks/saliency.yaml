trainer:
  callbacks:
    - class_path: lightning_xai.Saliency
      init_args:
        score: logit
        samples: probes
