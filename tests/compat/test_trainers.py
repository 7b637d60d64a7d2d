"""Real trainers, each in a process of its own. The programs hold the assertions."""

import pytest

from .. import smollm2
from .harness import environment, packages, run

pytestmark = pytest.mark.slow


def test_the_trainer_of_transformers(site, tmp_path):
    run("with_trainer.py", tmp_path, site)


def test_trl_through_use_liger_kernel(site, tmp_path):
    run("with_trl_liger.py", tmp_path, site, *packages("trl-1.12", "datasets"))


def test_trl_post_training_through_use_liger_kernel(site, tmp_path):
    run("with_trl_policies.py", tmp_path, site, *packages("trl-1.12", "datasets"))


def test_trl_through_use_kernels(tmp_path):
    run("with_trl_kernels.py", tmp_path, *packages("trl-1.20", "datasets"))


def test_trl_with_a_patched_model(site, tmp_path):
    run("with_trl_patched.py", tmp_path, site, environment("peft"), *packages("trl-1.20", "datasets"))


@pytest.mark.gpu
def test_200_steps_of_lora_follow_the_plain_run_with_and_without_replay(tmp_path):
    path = environment("peft"), *packages("trl-1.20", "datasets")
    print(run("with_trl_lora.py", tmp_path, *path, arguments=(smollm2.download(), 200)))


def test_a_trl_that_differs_is_left_alone(tmp_path):
    run("with_trl_changed.py", tmp_path, *packages("trl-1.20", "datasets"))


def test_liger_s_orpo_trainer(site, tmp_path):
    run("with_orpo.py", tmp_path, site, environment("peft"), *packages("trl-1.20", "datasets"))


def test_the_liger_plugin_of_axolotl(site, tmp_path):
    run("with_axolotl.py", tmp_path, site, *packages("axolotl", "datasets"))


@pytest.mark.parametrize("trainer", ["llamafactory", "veomni", "verl"])
def test_the_liger_hook_of(trainer, site, tmp_path):
    run(f"with_{trainer}.py", tmp_path, site, *packages("trainers"))


def test_the_liger_hook_of_swift(site, tmp_path):
    run("with_swift.py", tmp_path, site, *packages("ms-swift", "trainers"))
