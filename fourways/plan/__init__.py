"""`run_all.sh --plan`: what each strategy would need, from a run on tensors that have no memory.

fake_model   builds the model without its weights, and cuts it into layers
trace        records the memory and the FLOPs of one forward and backward pass
sizing       scales two traces to any micro-batch, for the whole model or for each stage
footprints   adds what DDP, ZeRO-1 and DGC need, and `stages` does so for the pipeline
settings     tries flags and numbers of cards, and ranks the results
advice       writes the plan
"""
