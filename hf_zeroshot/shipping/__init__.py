"""Ways out for a model: the card, the Hub and the two exports."""
