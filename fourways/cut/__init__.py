"""Cut any model into layers for the pipeline: by tracing it, or else at its list of blocks.

`cut` does that, and checks the result against the model."""

from fourways.cut.checked import cut
