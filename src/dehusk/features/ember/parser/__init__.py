"""The results and warnings of a full pefile parse, computed without most of pefile's directory traversals.

Each fast path either reproduces what pefile does with one directory, or falls back to pefile. The fallback is always
correct, so the fast paths accept only regular input. They reproduce pefile 2024.8.26 only.
"""
