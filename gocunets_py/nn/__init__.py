"""What layers are made of: `Layer`, its `Config`, nodes, and direct calls."""
