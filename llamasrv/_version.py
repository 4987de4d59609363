"""The version, for the build and for layers that may not import the package's top level."""

__version__ = "0.1.0"
