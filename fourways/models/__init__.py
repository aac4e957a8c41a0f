"""The built-in and the pretrained models, and how a model's loss is counted and scored.

The job calls `builder.build` and `loss.Loss`."""
