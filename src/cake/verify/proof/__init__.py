"""The second and third layers: one run stands for every interleaving, and induction extends it to every shape."""
