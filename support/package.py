"""Four ways to train one PyTorch model on many processes. The wheel ships this as its __init__.py."""
