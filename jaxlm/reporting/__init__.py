"""What a run tells about itself: metrics, samples, its log, TensorBoard, W&B, the plot and the closing summary."""
