"""The directory that `gradpatch run` puts on its children's PYTHONPATH. It must hold no module but sitecustomize."""
