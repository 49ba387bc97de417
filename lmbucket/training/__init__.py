"""Settings, the training loop, checkpoints, parallel runs and reports."""
