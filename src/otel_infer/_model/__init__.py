"""The words that every layer shares: jobs, records, ids and attribute names."""
