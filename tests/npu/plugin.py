"""`pytest -p tests.npu.plugin` makes the stand-in the device of every test, before transformers can look for one."""

from .. import conftest as _chooses_the_interpreter  # noqa: F401
from . import device

device.install()
