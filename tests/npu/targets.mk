# Whole steps on a stand-in for an NPU, described in docs/ascend.md. The device lasts for a process, so they run apart.
.PHONY: npu npu-environments

EXTRA_TESTS += npu
PYTEST_ARGS += --ignore tests/npu

# These wheels are only read, for their lists of ops.
NPU_WHEELS := $(patsubst %,.envs/torch-npu-%/.ready,2.7.1 2.10.0)

$(NPU_WHEELS): .envs/torch-npu-%/.ready: | $(VENV)
	rm -rf $(@D)
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
		--platform manylinux_2_28_x86_64 --dest $(@D) torch-npu==$*
	@touch $@

npu-environments: $(NPU_WHEELS)

environments: npu-environments

# A real card stays out of sight.
npu: setup npu-environments compat-environments
	CUDA_VISIBLE_DEVICES= TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(PYTEST) -p tests.npu.plugin tests/npu
