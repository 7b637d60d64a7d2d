# The ways in also run on the oldest supported transformers and kernels, which load and kernelize differently.
.PHONY: routes-5.17

EXTRA_TESTS += routes-5.17

routes-5.17: setup
	PYTHONPATH=.envs/transformers-5.17 $(PYTEST) tests/routes -m "not slow"
