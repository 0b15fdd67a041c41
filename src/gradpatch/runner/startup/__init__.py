"""`gradpatch run` puts this directory on its children's PYTHONPATH, so it must hold nothing but sitecustomize."""
