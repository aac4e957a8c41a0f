"""`run_all.sh --plan`: what each strategy would need, from a run on tensors that have no memory.

`sizing` measures the model, `footprints` adds each strategy's needs, and `advice` chooses."""
