"""Divergences of rows x, those of a student, from rows y, those of a teacher. `lm_head` has them fused."""
