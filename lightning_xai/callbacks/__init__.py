"""The callbacks, by family. Their public names are those of `lightning_xai` itself."""
