"""From a training loop to a store, whatever the framework: what, when, and the thread that writes it."""
