"""Making data, training models and scoring them. Needs the `train` extra."""
