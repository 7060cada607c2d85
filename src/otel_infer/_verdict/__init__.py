"""Whether a run was slow, and why: baselines, evidence and causes."""
