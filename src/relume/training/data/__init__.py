"""Data sets on disk, their generation, and the samplers that cut batches from them."""
