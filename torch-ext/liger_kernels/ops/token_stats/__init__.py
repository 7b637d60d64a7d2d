"""What every loss needs from a row of logits, as eight fp32 numbers for each token."""
