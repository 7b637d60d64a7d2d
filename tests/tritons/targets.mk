# .venv has the oldest Triton that the launch short cut covers. The newest runs the suite's quick part, and those
# between them the short cut's tests.
TRITON_NEWEST := 3.9.0
TRITONS_BETWEEN := 3.7.1 3.8.0

TRITON_ENVS := $(patsubst %,.envs/triton-%/.ready,$(TRITONS_BETWEEN) $(TRITON_NEWEST))
TRITON_SHORT_CUTS := $(addprefix short-cut-,$(TRITONS_BETWEEN))

.PHONY: tritons triton-newest $(TRITON_SHORT_CUTS)

EXTRA_TESTS += tritons

# Runs pytest on the release $(1), having made sure that Python finds that one.
pytest_on_triton = export PYTHONPATH=$(CURDIR)/.envs/triton-$(1) \
	&& $(PYTHON) -c 'import triton; assert triton.__version__ == "$(1)", triton.__file__' && $(PYTEST)

$(TRITON_ENVS): .envs/triton-%/.ready: | $(VENV)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-deps --target $(@D) triton==$*
	@touch $@

environments: $(TRITON_ENVS)

tritons: $(TRITON_SHORT_CUTS) triton-newest

$(TRITON_SHORT_CUTS): short-cut-%: .envs/triton-%/.ready
	$(call pytest_on_triton,$*) tests/runtime/test_short_cut.py

# What reads a model's code, and decides what to fuse, does not depend on Triton's release.
triton-newest: setup .envs/triton-$(TRITON_NEWEST)/.ready
	$(call pytest_on_triton,$(TRITON_NEWEST)) $(PYTEST_ARGS) -m "not slow" \
		$(addprefix --ignore tests/,patching recognize sweep)
