"""One file for each kind of module that is patched: its `Swap`, and the function that finds it for a module."""
