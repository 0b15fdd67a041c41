"""`gradpatch run`: patch the DDP models of a script that knows nothing of gradpatch."""
