"""One module for each format, named after its extension and imported when first needed.

Each has ``write(result, path, progress)``. ``Result.save`` makes the file appear whole or not at all.
"""

FORMATS = ("json", "csv", "rttm", "mp4", "png", "srt", "vtt", "clips")
