"""OpenVINO: its CPU plugin reports each node to ITT, and we stand in as the collector."""
