"""Every causal and image-text model type of transformers, shrunk, and compared with its plain model.

configs.py makes a type's config tiny, by rules and with the exceptions of special.py. tiny.py builds the model, and
batches.py its inputs. compare.py takes a step with and without the patch, and `python -m tests.sweep` does so for every
type and writes docs/supported-models.md.
"""
