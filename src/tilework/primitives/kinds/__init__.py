"""The primitives by name. Each is a subclass of `PrimitiveDesc` that only makes its `Spec`."""
