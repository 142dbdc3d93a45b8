"""What LearningForecast needs to know of a Trainer."""
