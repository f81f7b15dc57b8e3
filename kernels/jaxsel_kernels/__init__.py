"""Pure JAX kernels: arrays and keys in, arrays out, written for one chain or problem."""
