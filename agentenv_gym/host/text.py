"""Text that is about to be written to a file."""


def encodable(text: object) -> str:
    """Replace what UTF-8 cannot hold, such as the stray bytes of a file's name."""
    return str(text).encode(errors="replace").decode()
