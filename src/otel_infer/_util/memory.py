"""This process's resident memory."""


def resident_bytes() -> int:
    """0 where the system will not tell, as in some sandboxes."""
    import psutil

    try:
        return psutil.Process().memory_info().rss
    except (psutil.Error, OSError):
        return 0
