"""The kinds of checkpoints: how each is recognised, and which parts it is made of."""
