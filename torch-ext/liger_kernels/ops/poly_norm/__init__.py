"""PolyNorm: a weighted sum of the RMSNorms of x³, x² and x."""
