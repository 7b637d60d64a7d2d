"""Taking tokens to their experts and back: a row for each choice of each token, with the rows sorted by expert."""
