"""One file for each thing that is measured of translations."""
