"""All that lies between the experts' two matmuls: the first one's bias, the gate, and the router's share."""
