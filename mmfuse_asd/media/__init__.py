"""Files and pipes to timestamped pictures and sound. Nothing here knows of faces."""
