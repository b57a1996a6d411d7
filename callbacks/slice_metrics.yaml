trainer:
  callbacks:
    - class_path: lightning_xai.SliceMetrics
      init_args:
        by:
          - label
          - camera
          - age: [18, 30]
          - [camera, label]
        metrics:
          auroc:
            class_path: torchmetrics.classification.MulticlassAUROC
            init_args: {num_classes: 3}
        resamples: 50
