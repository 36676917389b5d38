"""One small adapter for each RL library that needs one. Each has an extra of its name."""
