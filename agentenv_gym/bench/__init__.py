"""Measurements that users can make on their own hardware and workloads."""
