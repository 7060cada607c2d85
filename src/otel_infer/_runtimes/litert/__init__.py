"""LiteRT: a delegate that claims no node is shown the graphs, and times each node."""
