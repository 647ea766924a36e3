"""The private interfaces of other libraries that we rely on, with a module for each library.

A name that is looked up by string belongs here, since its renaming would raise nothing.
`tests/test_internals.py` checks that each still exists, and means what we take it to. The Trainer's
are in `callbacks/huggingface_link.py`, which may import transformers.
"""
