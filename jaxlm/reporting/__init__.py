"""What a run reports: metrics, samples, its log, TensorBoard, W&B, plots, comparisons and the final summary."""
