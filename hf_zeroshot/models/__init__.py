"""Loading, saving and editing models, and the families that know how each is told its languages."""
