"""Every use of private torch API, by subject."""
