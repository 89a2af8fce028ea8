"""Makes the quantized test checkpoints with each format's own tools."""
