"""One rank's gradients: which parameters there are, which got a gradient, and when backward ends."""
