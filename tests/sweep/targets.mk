# Every causal and image-text model type against its plain model. `make test` has a sample of them.
.PHONY: sweep

# For instance SWEEP="--jobs 14" on a GPU, or SWEEP="--only 'glm.*' --formulas".
sweep: setup
	$(PYTHON) -m tests.sweep --lora $(SWEEP)
