"""Storage formats: how a float is rounded and laid out in memory.

Each format's arithmetic is written once, on the operations of ``bits.Bits``, so all back ends store
the same bits. Values are float32 or int32, in a back end's own representation, and integers wrap
around. ``dispatch.py`` chooses the arithmetic for each load and store. docs/formats.md describes
the formats for users.
"""
