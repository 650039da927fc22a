"""The back ends. Each turns a function in kernel form into something that can be launched."""
