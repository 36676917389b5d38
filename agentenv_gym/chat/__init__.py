"""Language models as policies: their conversations with an env, and what is kept of those."""
