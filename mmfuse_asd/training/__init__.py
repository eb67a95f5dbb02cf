"""Training and fine-tuning on prepared tracks: see ``config.load_config`` and ``run.train``."""
