"""Running a trained model: generating text, and scoring it on data and on benchmark tasks."""
