"""The keys and values of latent attention, in which all heads share the last channels of their keys."""
