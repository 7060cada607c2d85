"""onert: an observer of ours, in front of the runtime's own, times every job."""
