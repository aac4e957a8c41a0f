"""Cut any model into layers for the pipeline: by tracing it, or else at its list of blocks.

`cut` does that, and checks the result against the model."""

from .checked import TOLERANCE, cut, forked, require_same
from .layers import Layers
from .traced import Layer, Tracer, find, split, weights_used
