"""The parts of the proof that an author's tiles are only copies."""
