"""The checkpoint format on disk: manifest, data files and checksums. Nothing here knows a model or a rank."""
