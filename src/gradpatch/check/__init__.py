"""`gradpatch check`, which holds gradpatch against one process on the user's own hardware."""
