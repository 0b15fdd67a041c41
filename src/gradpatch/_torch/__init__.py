"""Every use of private torch API, by subject, each with its reason."""
