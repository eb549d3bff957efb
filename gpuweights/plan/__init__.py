"""The contract between the compiler and the back ends: primitives, plans and protocols."""
