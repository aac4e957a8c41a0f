"""Cut any model into layers for the pipeline.

checked   has `cut`, which tries both ways and checks the layers against the model
traced    cuts a model that torch.fx can trace
blocks    cuts any other model at its list of blocks, which `outline` finds
layers    has what both ways use
"""

from fourways.cut.checked import cut
