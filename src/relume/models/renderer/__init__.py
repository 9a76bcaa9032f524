"""The renderer: DLSS 5's U-Net of shifted-window transformer blocks, at any size."""
