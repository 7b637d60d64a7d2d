# The Ascend checks, described in docs/ascend.md. `make ascend CASES=rope` runs only the tests that `pytest -k` selects.
.PHONY: ascend ascend-compile ascend-costs ascend-docs ascend-environments gpu-compile torch-2.7 torch-2.7-environment

EXTRA_TESTS += ascend
PYTEST_ARGS += --ignore tests/ascend

ASCEND_INSTALL := $(PYTHON) -m tests.ascend.environments
FOR_ASCEND := TRITON_INTERPRET=0 PYTHONPATH=.envs/triton-ascend:torch-ext
FOR_GPUS := TRITON_INTERPRET=0 TRITON_CACHE_DIR=.envs/cache/triton TRITON_STORE_BINARY_ONLY=1
# pytest exits with 5 when it has skipped or deselected everything. With CI=true that stays a failure.
ascend_pytest = $(PYTEST) --tb=short --maxschedchunk 1 $(if $(CASES),-k '$(CASES)') $(addprefix tests/ascend/test_,$(1:=.py)) \
	|| [ $$? = 5 -a "$$CI" != true ]

ascend: ascend-compile gpu-compile torch-2.7

environments: ascend-environments torch-2.7-environment

ascend-environments: $(VENV)
	$(ASCEND_INSTALL) triton-ascend ascendnpu-ir-1.0.0 ascendnpu-ir-1.2.0 llvm-19

ascend-compile: ascend-environments
	$(FOR_ASCEND) $(call ascend_pytest,chips costs faults lowered short_cut sweep)

# Estimates that rank versions of a kernel, and are no timing. `ROWS=rope` prints only the rows with that in their name.
ascend-costs: ascend-environments
	$(FOR_ASCEND) $(PYTHON) -m tests.ascend.costs $(ROWS)

ascend-docs: ascend-environments
	$(FOR_ASCEND) $(PYTHON) -m tests.ascend.buffer_table

gpu-compile: $(VENV)
	$(FOR_GPUS) $(call ascend_pytest,gpus)

torch-2.7-environment: $(VENV)
	$(ASCEND_INSTALL) torch-2.7

torch-2.7: torch-2.7-environment
	$(call ascend_pytest,torch_2_7)
