"""One module for each format in which a result is saved."""
