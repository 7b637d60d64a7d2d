# The trainers that tests/compat runs. Each list under environments/ becomes a directory for PYTHONPATH, installed
# without dependencies so that pip never brings another torch. If one cannot be installed its tests skip, except in CI.
# The directory is named site-packages because dill, which datasets uses, pickles a module by value anywhere else.
.PHONY: compat compat-environments

COMPAT_LISTS := $(wildcard tests/compat/environments/*.txt)
COMPAT_ENVS := $(COMPAT_LISTS:tests/compat/environments/%.txt=.envs/%/.ready)

$(COMPAT_ENVS): .envs/%/.ready: tests/compat/environments/%.txt | $(VENV)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-deps $(PIP_OPTIONS) --target $(@D)/site-packages -r $< && touch $@ || [ "$$CI" != true ]

.envs/axolotl/.ready .envs/megatron/.ready: PIP_OPTIONS := --ignore-requires-python

# Liger-Kernel itself, as a file for the tests to install in an environment of their own.
.envs/liger-wheel/.ready: | $(VENV)
	$(PYTHON) -m pip download --quiet --no-deps --dest $(@D) liger-kernel==0.8.7 && touch $@ || [ "$$CI" != true ]

compat-environments: $(COMPAT_ENVS) .envs/liger-wheel/.ready

# Only slow tests need them, so `make quick` does not install them.
pytest environments: compat-environments

compat: compat-environments
	$(PYTEST) tests/compat

# examples/trl_finetune.py on a fresh build. MODEL and STEPS are its --model and --steps.
.PHONY: trl-demo

trl-demo: build .envs/trl-1.20/.ready .envs/datasets/.ready
	HF_HUB_DISABLE_TELEMETRY=1 PYTHONPATH=.envs/trl-1.20/site-packages:.envs/datasets/site-packages \
		$(PYTHON) examples/trl_finetune.py $(if $(MODEL),--model "$(MODEL)") $(if $(STEPS),--steps $(STEPS))
