"""This process's resident memory."""

from otel_infer._util.interrupts import pass_on_interruption


def resident_bytes() -> int:
    """0 where the system will not tell, as in some sandboxes."""
    import psutil

    try:
        return psutil.Process().memory_info().rss
    except (psutil.Error, OSError):
        pass_on_interruption()
        return 0
