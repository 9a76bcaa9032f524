"""The still model: a small convolutional U-Net that reads light off frozen DINOv2 features."""
