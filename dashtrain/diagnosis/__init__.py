"""Stored numbers in, findings out. Rules are fed in step order, so a live job costs only what is new."""
