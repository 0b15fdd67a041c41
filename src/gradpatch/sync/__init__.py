"""Names that stored pickles refer to. They must stay where they are, and nothing else belongs here."""
