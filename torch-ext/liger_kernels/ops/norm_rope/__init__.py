"""RMSNorm of each head of q and k, then RoPE, as Qwen3 and Gemma 3 have them."""
