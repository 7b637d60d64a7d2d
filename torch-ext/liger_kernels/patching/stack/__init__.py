"""A backbone's layers, taken as one: they run on the real tokens alone, and may be replayed from CUDA graphs.

forward.py runs the backbone's own code, which only notes its masks.py and its layers' calls.py. run.py then
chooses how the layers run, from the tokens that the batch needs (batch.py) and from the obstacles.py: who reads the
output (scoring.py) and what is in the layers (survey.py). layouts.py, attention.py and mixers.py run them without
padding. replay.py keeps a bucket of graphs.py for each size, for as long as its snapshot.py of the layers holds.
"""
