"""The whole upscaler in plain PyTorch: batched, trainable, and the measure of other engines.

Letters in shapes: B streams; h x w render pixels; Hc x Wc canvas pixels; H x W output pixels.
Pictures are [B, channels, height, width]. Positions are (x, y), with pixel p's centre at p + 0.5.
"""
