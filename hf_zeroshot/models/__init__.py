"""Loading models, making new ones, and the families that know where language tags go."""
