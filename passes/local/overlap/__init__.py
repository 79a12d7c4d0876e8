"""Rewrites of a partitioned graph that hide communication behind compute, or spare memory or latency.

None changes a value. Each kind proposes `Change`s, and `choose` keeps those that the cost model says pay.
"""
