"""The output of a layer under hyper-connections: the residual streams mixed, and the layer's result added to each."""
