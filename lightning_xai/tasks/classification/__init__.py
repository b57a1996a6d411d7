"""Classification: binary, multiclass, ordinal, and each label of a multilabel model."""
