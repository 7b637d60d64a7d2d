"""Each token's cross entropy, and the total variation between a student's softmax and a teacher's."""
