"""Things that run PTX, behind one interface."""
