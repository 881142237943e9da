"""One function for each command. `reid_nas` exports them.

Results are the dicts that the run folder keeps as JSON. Each function checks its config before it
imports torch, which is slow.
"""
