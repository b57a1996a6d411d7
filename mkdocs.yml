site_name: lightning_xai
strict: true
use_directory_urls: false  # so that the built pages open from the disk
hooks: [docs/hooks.py]
watch: [README.md, callbacks, lightning_xai]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # no request to another host
  features: [navigation.indexes, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            members: false

nav:
  - Start: README.md
  - docs/tutorial.md
  - docs/methods.md
  - Callbacks:
      - callbacks/README.md
      - callbacks/recorder.md
      - callbacks/slice_metrics.md
      - callbacks/paired_errors.md
      - callbacks/interventions.md
      - callbacks/saliency.md
      - callbacks/grad_cam.md
      - callbacks/occlusion.md
      - callbacks/lime.md
      - callbacks/shap.md
      - callbacks/anchors.md
      - callbacks/fgsm.md
      - callbacks/pgd.md
      - callbacks/strong_attack.md
      - callbacks/integrated_gradients.md
      - callbacks/smooth_grad.md
      - callbacks/map_quality.md
      - callbacks/shortcut_scan.md
      - callbacks/slice_finder.md
      - callbacks/suspect_labels.md
      - callbacks/training_audit.md
      - callbacks/precision_recall.md
      - callbacks/calibration.md
      - callbacks/gate.md
  - Guides:
      - docs/steps.md
      - docs/tasks.md
      - docs/recording.md
      - docs/dashboard.md
      - docs/command.md
      - docs/explainers.md
      - docs/lime-and-anchors.md
      - docs/maskers.md
      - docs/statistics.md
      - docs/stored-runs.md
  - API reference:
      - docs/reference/README.md
      - docs/reference/callbacks.md
      - docs/reference/functions.md
      - docs/reference/results.md
      - docs/reference/inputs.md
      - docs/reference/runs.md
  - docs/glossary.md
  - docs/support.md
  - docs/troubleshooting.md
  - docs/speed.md
  - docs/architecture.md
  - CHANGELOG.md
