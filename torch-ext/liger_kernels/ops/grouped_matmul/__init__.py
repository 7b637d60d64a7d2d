"""A matmul for each group of rows, such as an expert's, where only the device knows the groups' sizes."""
