"""The data that every layer shares: jobs, records, ids, shapes and attribute names."""
