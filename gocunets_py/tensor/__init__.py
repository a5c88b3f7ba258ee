"""Memory: volumes, their element types and layouts, and blending."""
