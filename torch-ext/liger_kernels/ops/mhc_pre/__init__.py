"""The input of a layer under hyper-connections: a weighted sum of each token's residual streams."""
