"""A model's loss. Its own forward runs on a view of the model in which the head is lazy and the loss is ours.

`_recognize/loss_flow.py` says whether a forward allows that, and find.py whether it scores a language model's head.
forward.py makes the view, and call.py holds what one call knows. lazy_logits.py is what the forward gets from the
head, deferred.py is what the caller may get as logits, and weight.py reaches the head's weight.
"""
