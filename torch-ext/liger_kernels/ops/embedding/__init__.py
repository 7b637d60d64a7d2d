"""An embedding. Its forward, a copy of rows, stays that of torch."""
