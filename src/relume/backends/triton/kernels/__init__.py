"""The Triton source. Letters in shapes: T tokens of a tile, C channels, K inputs, N outputs.

- A level is [rows, columns, C], in the operands' type. The type of a pointer so decides the
  arithmetic, and `FP8` says whether values are rounded to E4M3. Sums are FP32.
- A matrix is stored transposed, [N, K], the only order that FP8 tensor cores read quickly.
- Tiles have sides that are powers of two. Other widths are masked, at no cost to those that fit.
- Token and pixel numbers become 64-bit before they are multiplied: 8K inputs pass 2**31 values.
- Sizes are never specialised on, so one binary serves every frame.
"""
