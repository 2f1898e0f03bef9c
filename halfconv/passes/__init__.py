"""IR to IR. The pipeline module lists the passes in order."""
