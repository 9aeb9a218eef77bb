"""Measurements that each answer one question, such as the time to a first result or the tail latency."""
