"""What the trainer needs to know of each network: see `trainer.Task`."""
